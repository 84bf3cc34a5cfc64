-- The CUDA driver's numbers for some element types of a tensor map. Triton's descriptors use them,
-- and plugins/cuda/driver.lua lists them among the constants that a test checks against cuda.h.
return {
  CU_TENSOR_MAP_DATA_TYPE_FLOAT64 = 8,
  CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 = 9,
  CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ = 10,
  CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 = 11,
}
