"""Chat files to token shards. pipeline.py tells the story; docs/data.md is the manual."""
