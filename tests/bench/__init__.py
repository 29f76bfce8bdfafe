"""`make bench`: the packaged agent in the lab, each figure beside its baseline and its target."""
