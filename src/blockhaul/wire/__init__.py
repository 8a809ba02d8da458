"""Protocol codecs. Nothing here does I/O, so clients and servers share them."""
