"""Rows from any source: a file, a data set's folder or a hub id, in any of the formats.

`Sources` holds the settings, and its `find` gives the files, whose rows `read_rows` streams.
"""

from zoo.data.sources.files import DataFile as DataFile
from zoo.data.sources.files import Found as Found
from zoo.data.sources.files import Row as Row
from zoo.data.sources.files import read_rows as read_rows
from zoo.data.sources.settings import Sources as Sources
