"""Where stores lie: folders, buckets, open files, the cache, and threads that fetch ahead."""
