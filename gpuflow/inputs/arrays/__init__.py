"""Finding an array in a file or a Python object, without reading its entries."""
