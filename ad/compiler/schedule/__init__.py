"""From steps to IR: the order and the kind of each loop that one thread runs, on either target."""
