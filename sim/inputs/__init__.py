"""Reads what users bring: values, model configs, profiles, case tables and logs.

People type these files or export them from other tools, so they are rarely clean. A reader here gives the
same result for every spelling that has one meaning, and names the file, the line and the cause where there
are two. The rest of the package then sees only typed records, such as a Case, a Workload or a System.
"""
