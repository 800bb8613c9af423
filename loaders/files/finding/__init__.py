"""The steps by which `find_files` lists files, and tells data from its copies."""
