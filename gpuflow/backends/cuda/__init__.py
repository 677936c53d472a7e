"""A GPU as a back end. Importing this package itself touches neither CuPy nor a GPU."""
