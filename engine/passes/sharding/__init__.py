"""From a graph on a group of devices to one graph for each member, with collectives in it."""
