"""What release 0.1.0 gave and stored, which every later version must give and read.

These tests use public names only, so that they outlive any rearrangement of the source. A failure
here means that the code has changed what users rely on: mend the code, and keep the fixtures.
"""
