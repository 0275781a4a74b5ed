"""HDF5 files as sources: stores, plain groups, and the conventions of netCDF, MATLAB, AnnData and pandas."""
