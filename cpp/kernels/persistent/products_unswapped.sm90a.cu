#include "kernels/persistent/launch_products.cuh"
#include "kernels/persistent/unswapped_epilogue.cuh"

namespace jax_cutlass::persistent {
namespace {

// `epilogue` lacks what every product has.
template <class Problem, class Epilogue>
void launch_unswapped(Stream stream, const Problem& problem, Epilogue epilogue) {
  if (problem.out.size() == 0) return;
  const MatrixView out = MatrixView::of(problem.out);
  require(out.element_bytes == 2 && out.matrices == 1, "the unswapped kernel writes one 16-bit matrix");
  const ProductLoader<UnswappedFp8> loader(problem.factors, out.columns, epilogue.gated);
  auto tiles = loader.tiles(problem.schedule, problem.factors, out.columns, epilogue.gated);
  tiles.last_column_is_quick = (out.columns - 1) % tiles.tile_columns < tiles.tile_columns / 2;
  epilogue.output = typename Epilogue::Store(out);
  epilogue.x = loader.x;
  epilogue.bias_pitch = problem.bias.columns();
  epilogue.columns = out.columns;
  launch_kernel<TileLayout::kWide>(stream, problem.factors.element, problem.schedule,
                                   KernelParams<ProductLoader<UnswappedFp8>, Epilogue>{loader, epilogue, tiles});
}

}  // namespace

void launch_unswapped(Stream stream, const GroupedProduct& problem) {
  require(!problem.c && !problem.scatter, "the unswapped kernel takes no c and no scatter");
  launch_unswapped(stream, problem,
                   UnswappedEpilogue<false>{.alpha = problem.alpha.as<float>(),
                                            .row_scale = problem.row_scale.as<float>(),
                                            .bias = {problem.bias, problem.bias}});
}

void launch_unswapped(Stream stream, const ActivatedProduct& problem) {
  using Epilogue = UnswappedEpilogue<true>;
  launch_unswapped(stream, problem,
                   Epilogue{.pre = Epilogue::Store(by_halves(problem.pre, problem.gated)),
                            .bias = {problem.bias, second_bias_of(problem)},
                            .function = problem.activation,
                            .gated = problem.gated,
                            .keeps_pre = bool(problem.pre)});
}

}  // namespace jax_cutlass::persistent
