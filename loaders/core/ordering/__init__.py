"""Works out the order of sample numbers: shuffles, shards, and the place to resume from."""
