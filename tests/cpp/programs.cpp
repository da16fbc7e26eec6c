// Building programs and running them.
#include <numeric>

#include "base/counters.h"
#include "support.h"

namespace systolic::tests {

TEST_CASE("the builder refuses a mistake at its line") {
  Builder builder;
  Value x = builder.parameter({DType::F32, {2, 3}});
  CHECK_THROWS_AS(x + x.to(DType::I32), Error);
  CHECK_THROWS_AS(reshape(x, {5}), Error);
  CHECK_THROWS_AS(slice(x, 1, 2, 2), Error);
  CHECK_THROWS_AS(reduce(x, {2}, Fold::Sum), Error);
  CHECK_THROWS_AS(repeat(2, {x}, [](Value index, const Values&) { return Values{index}; }), Error);
}

TEST_CASE("nested loops see the values around them") {
  Graph& graph = Graph::of(0);
  ArrayRef y = record(graph, upload(graph, {1, 2}), [](Value x) {
    return repeat(4, {x}, [&](Value outer, const Values& state) {
      return repeat(outer, state, [&](Value, const Values& inner) { return Values{inner[0] + x}; });
    })[0];
  });
  CHECK(download(graph, y) == Floats{7, 14});
}

TEST_CASE("padding never shows, and keeps compiles few") {
  Graph& graph = Graph::of(0);
  int64_t before = counters.compiles;
  for (int size = 3; size < 60; ++size) {
    Floats values(size), expected(size + 1, -1);
    std::iota(values.begin(), values.end(), -size);
    std::reverse_copy(values.begin(), values.end(), expected.begin());
    ArrayRef y = record(graph, upload(graph, values), [](Value x) {
      return concatenate({reverse(x, {0}), reshape(reduce(x, {0}, Fold::Max), {1})}, 0);
    });
    CHECK(download(graph, y) == expected);
  }
  CHECK(counters.compiles - before <= 4);
}

TEST_CASE("a long chain is cut as it grows") {
  Graph& graph = Graph::of(0);
  ArrayRef x = upload(graph, {0});
  int64_t before = counters.launches;
  for (int i = 0; i < 40000; ++i) {
    x = record(graph, std::move(x), [](Value y) { return y + 1; });
    graph.settle();
  }
  CHECK(counters.launches > before);
  CHECK(download(graph, x) == Floats{40000});
}

TEST_CASE("a refused operator spoils only what depends on it") {
  Graph& graph = Graph::of(0);
  ArrayRef x = record(graph, upload(graph, {1}), [](Value y) { return y * 3; });
  ArrayRef bad =
      record(graph, x, [](Value y) { return emit({.name = "nonsense"}, {y}, y.dtype(), y.dims()); });
  ArrayRef after = record(graph, bad, [](Value y) { return -y; });
  CHECK_THROWS_AS(graph.cut(), Error);
  CHECK_THROWS_AS(download(graph, after), Error);
  CHECK(download(graph, x) == Floats{3});
}

TEST_CASE("an update that runs out of memory is undone") {
  Graph& graph = Graph::of(1);
  ArrayRef weight = upload(graph, {1, 2});
  ArrayRef updated = record(graph, weight, [](Value x) {
    Value sorted = sort({iota({1 << 20}, 0) * reduce(x, {0}, Fold::Sum).to(DType::I32)}, 0)[0];
    return x + slice(sorted, 0, 5, 2).to(DType::F32);
  });
  weight->home = updated->home = 1;
  weight = nullptr;
  runtime::memory(1).limit = 1 << 20;
  CHECK_THROWS_AS(graph.cut(), Error);
  runtime::set_memory_fraction(1, 1);
  CHECK(download(graph, updated) == Floats{1, 2});
}

}  // namespace systolic::tests
