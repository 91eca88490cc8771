// From a launch's named arguments to the plain structs that the kernels' launchers take.
#pragma once

#include <functional>

#include "ffi/arguments.h"
#include "kernels/product.h"
#include "kernels/routing/sort_rows.h"

namespace jax_cutlass::ffi {

using Launch = std::function<void(Stream)>;

template <class Problem>
Launch launch_of(Problem problem) {
  return [problem = std::move(problem)](Stream stream) { launch(stream, problem); };
}

// The one that the attribute "operation" names.
Launch read_launch(Arguments& arguments);

// `role` is "x" or "w". A weight's second part is stored as the first is.
Factor read_factor(Arguments& a, const std::string& name, const std::string& role);

std::optional<Activation> read_activation(Arguments& a);

Launch read_product(Arguments& arguments);
Launch read_weight_gradient(Arguments& arguments);
Launch read_narrow_product(Arguments& arguments);
Launch read_factor_gradients(Arguments& arguments);
Launch read_adapt_rows(Arguments& arguments);
Launch read_encode(Arguments& arguments);
Launch read_decode(Arguments& arguments);

SortRows read_sort(Arguments& arguments);

}  // namespace jax_cutlass::ffi
