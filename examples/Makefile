# Rebuilds train.h5 only when a shard is added, changed or removed:  make -f examples/Makefile
H5PACK ?= h5pack
SHARDS := $(wildcard shards/*.csv)

# The folder is a prerequisite because its time changes when a shard is removed.
# --resume picks up after an interruption, and starts afresh if a shard that was read has changed.
train.h5: shards $(SHARDS)
	$(H5PACK) convert shards -o $@ --field y=label --overwrite --resume

# The store is always whole, so make need not delete it when it is interrupted.
.PRECIOUS: train.h5
