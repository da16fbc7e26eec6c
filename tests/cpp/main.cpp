#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdlib>

#include "graph/graph.h"
#include "pjrt/discovery.h"
#include "runtime/pool.h"

int main(int count, char** arguments) {
  using namespace systolic;
  setenv("SYSTOLIC_PLUGIN", "cpu", 1);
  setenv("SYSTOLIC_DEVICES", "2", 1);
  setenv("SYSTOLIC_CACHE_DIR", "off", 1);
  setenv("SYSTOLIC_CACHE_PROGRAMS", "4", 1);
  pjrt::machine = {0, "", CPU_PLUGIN};
  int status = doctest::Context(count, arguments).run();
  for (graph::Graph* graph : graph::Graph::all()) graph->abandon();
  runtime::drain_pool();
  return status;
}
