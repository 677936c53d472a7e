// A block's dynamic shared memory. A kernel that uses it, or a workspace, says how much in a global
// named memory_needs, which the launcher reads.

struct MemoryNeeds {
  long long shared_bytes;     // for a block
  long long workspace_bytes;  // for each item
};

#ifdef __CUDACC__
extern __shared__ double2 block_memory[];
#endif
