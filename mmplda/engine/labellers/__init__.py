"""The bases of the labellers: an EMA teacher, and the rounds of CBST and CRST."""
