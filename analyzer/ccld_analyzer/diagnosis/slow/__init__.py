"""The slow half of the tree. Statistics say whether and who; a fitted tree says which class; evidence says why."""
