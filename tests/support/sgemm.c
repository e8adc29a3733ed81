/* One checked matrix product through cuBLAS. It declares what it calls, so it needs no toolkit. */
#include <stdio.h>
#include <stdlib.h>

int cudaMalloc(void **, size_t), cudaMemcpy(void *, const void *, size_t, int);
int cublasCreate_v2(void **);
int cublasSgemm_v2(void *, int, int, int, int, int, const float *, const float *, int,
                   const float *, int, const float *, float *, int);

enum { N = 64, TO_DEVICE = 1, TO_HOST = 2 };
#define CHECK(call) \
  for (int status = (call); status;) return printf("%s gave %d\n", #call, status), 1

int main(void) {
  static float a[N * N], b[N * N], c[N * N];
  const float one = 1, zero = 0;
  void *handle, *on_a, *on_b, *on_c;
  for (int i = 0; i < N * N; i++) a[i] = i % 7, b[i] = i % 5 - 2;
  CHECK(cublasCreate_v2(&handle));
  CHECK(cudaMalloc(&on_a, sizeof a) || cudaMalloc(&on_b, sizeof b) || cudaMalloc(&on_c, sizeof c));
  CHECK(cudaMemcpy(on_a, a, sizeof a, TO_DEVICE) || cudaMemcpy(on_b, b, sizeof b, TO_DEVICE));
  CHECK(cublasSgemm_v2(handle, 0, 0, N, N, N, &one, on_a, N, on_b, N, &zero, on_c, N));
  CHECK(cudaMemcpy(c, on_c, sizeof c, TO_HOST));
  for (int row = 0; row < N; row++)
    for (int column = 0; column < N; column++) {
      float expected = 0;
      for (int k = 0; k < N; k++) expected += a[k * N + row] * b[column * N + k];
      CHECK(c[column * N + row] != expected);
    }
  return puts("product is right"), 0;
}
