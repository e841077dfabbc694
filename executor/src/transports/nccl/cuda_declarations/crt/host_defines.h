// The CUDA runtime's headers include three files that come with nvcc, and not
// with the runtime's own packages. Host code needs only these annotations from
// them. This folder is searched after the runtime's and before the system's, so
// a toolkit's files are taken only with that toolkit's runtime.

#ifndef PIPELOOM_EXECUTOR_SRC_TRANSPORTS_NCCL_CUDA_DECLARATIONS_CRT_HOST_DEFINES_H_
#define PIPELOOM_EXECUTOR_SRC_TRANSPORTS_NCCL_CUDA_DECLARATIONS_CRT_HOST_DEFINES_H_

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __host__
#define __device__
#define __device_builtin__
#define __cudart_builtin__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define CUDARTAPI
#define CUDARTAPI_CDECL
// NOLINTEND(bugprone-reserved-identifier)

#endif  // PIPELOOM_EXECUTOR_SRC_TRANSPORTS_NCCL_CUDA_DECLARATIONS_CRT_HOST_DEFINES_H_
