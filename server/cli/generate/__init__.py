"""`latentd generate`: images from the command line, on this machine or on a server.

Flags and rows both become flat request fields (`request_fields`), and those become a work item for
each image (`work_items`). `run_loop` gives the items to a client and writes the files.
"""
