// Stands in for a header of nvcc's; see host_defines.h.
