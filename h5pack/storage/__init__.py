"""The HDF5 file: its layout, chunks and journal. Only this package imports h5py."""
