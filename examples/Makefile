# Keeps train.h5 equal to the shards, and reads only those that are new or changed:  make -f examples/Makefile
H5PACK ?= h5pack
SHARDS := $(wildcard shards/*.csv)

# The folder is a prerequisite because its time changes when a shard is removed.
train.h5: shards $(SHARDS)
	$(H5PACK) convert shards -o $@ --field y=label --sync --resume

# The store is always whole, so make need not delete it when it is interrupted.
.PRECIOUS: train.h5
