"""From a placement of a Graph to the Plan that every engine executes."""
