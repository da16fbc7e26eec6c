#include "graph/schedule.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include "graph/exchange.h"

namespace systolic::graph {
namespace {

// Cutting costs fusion across the cut, and a launch. These say when the compile time saved is worth it.
constexpr size_t kFewestRepeats = 8;
constexpr size_t kShortestStretch = 400;
constexpr size_t kSmallestProgram = 32;
constexpr size_t kSmallestElementwiseProgram = 128;

constexpr size_t kWindow = 8;  // Nodes that must match to suggest a period.
constexpr size_t kPeriodsTried = 8;

struct Repeat {
  size_t begin = 0, end = 0, period = 0;
  size_t length() const { return end - begin; }
};

bool contracts(std::span<const Node> nodes) {
  return std::ranges::any_of(nodes, [](const Node& node) { return node.kernel->contracts; });
}

// The commonest distances from a run of nodes back to the last run like it.
std::vector<size_t> likely_periods(const std::vector<uint64_t>& tokens) {
  std::unordered_map<uint64_t, size_t> last_seen, votes;
  uint64_t window = 0;
  for (size_t i = 0; i < tokens.size(); ++i) {
    window = (window << 64 / kWindow) + tokens[i];
    auto [seen, is_new] = last_seen.try_emplace(window, i);
    if (!is_new) ++votes[i - std::exchange(seen->second, i)];
  }
  std::vector<std::pair<size_t, size_t>> ranked;
  for (auto [period, count] : votes) ranked.emplace_back(count, period);
  std::ranges::sort(ranked, std::greater());
  std::vector<size_t> periods;
  for (size_t i = 0; i < std::min(ranked.size(), kPeriodsTried); ++i) periods.push_back(ranked[i].second);
  // Compiled graphs are few nodes, too few for a window.
  for (size_t period = 1; tokens.size() < kShortestStretch && period <= kWindow; ++period)
    periods.push_back(period);
  std::ranges::sort(periods);
  return periods;
}

// The longest stretch that repeats at least `fewest` times and is worth cutting.
Repeat longest_repeat(std::span<const Node> nodes, size_t fewest) {
  Repeat best;
  if (weight_of(nodes) < kShortestStretch) return best;
  std::vector<uint64_t> tokens;
  for (const Node& node : nodes) tokens.push_back(node.kernel->form.word());
  for (size_t period : likely_periods(tokens)) {
    for (size_t begin = 0, i = 0; i + period <= tokens.size(); ++i) {
      if (i + period < tokens.size() && tokens[i] == tokens[i + period]) continue;
      Repeat found{begin, i + period, period};
      begin = i + 1;
      if (found.length() > best.length() && found.length() >= fewest * period &&
          weight_of(nodes.subspan(found.begin, found.length())) >= kShortestStretch) {
        best = found;
      }
    }
  }
  return best;
}

// The first place within a period that the fewest arrays cross. Sizes are left out, since they may vary.
size_t narrowest_phase(std::span<const Node> nodes, const Repeat& repeat) {
  std::span<const Node> sample = nodes.subspan(repeat.begin, std::min(repeat.length(), 3 * repeat.period));
  std::unordered_map<const Array*, std::pair<size_t, size_t>> lives;
  for (size_t i = 0; i < sample.size(); ++i) {
    for (const ArrayRef& input : sample[i].inputs()) {
      if (auto life = lives.find(input.get()); life != lives.end()) life->second.second = i;
    }
    for (const ArrayRef& output : sample[i].outputs()) lives[output.get()] = {i, i};
  }
  std::vector<int> crossing(sample.size() + 1);
  for (auto [array, life] : lives) {
    ++crossing[life.first + 1];
    --crossing[life.second + 1];
  }
  for (size_t i = 1; i < crossing.size(); ++i) crossing[i] += crossing[i - 1];
  auto second = crossing.begin() + repeat.period;
  return std::min_element(second, second + repeat.period) - second;
}

// The cuts within a repeat, from its first boundary to its last.
std::vector<size_t> boundaries(std::span<const Node> nodes, const Repeat& repeat) {
  size_t smallest =
      contracts(nodes.subspan(repeat.begin, repeat.period)) ? kSmallestProgram : kSmallestElementwiseProgram;
  size_t weight = weight_of(nodes.subspan(repeat.begin, repeat.period));
  size_t step = (smallest + weight - 1) / weight * repeat.period;
  std::vector<size_t> cuts;
  for (size_t at = repeat.begin + narrowest_phase(nodes, repeat); at <= repeat.end; at += step)
    cuts.push_back(at);
  return cuts;
}

void append_ends(std::span<const Node> nodes, size_t begin, size_t end, std::vector<size_t>& ends) {
  if (begin == end) return;
  std::span<const Node> stretch = nodes.subspan(begin, end - begin);
  Repeat repeat = longest_repeat(stretch, kFewestRepeats);
  if (repeat.period == 0) return ends.push_back(end);
  std::vector<size_t> cuts = boundaries(stretch, repeat);
  append_ends(nodes, begin, begin + cuts.front(), ends);
  for (size_t i = 1; i < cuts.size(); ++i) ends.push_back(begin + cuts[i]);
  append_ends(nodes, begin + cuts.back(), end, ends);
}

}  // namespace

size_t weight_of(std::span<const Node> nodes) {
  size_t total = 0;
  for (const Node& node : nodes) total += node.kernel ? node.kernel->weight : 0;
  return total;
}

void drop_dead(std::vector<Node>& nodes) {
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (!node->kernel || !node->kernel->checks.empty() || node->kernel->exchange) continue;
    if (std::ranges::all_of(node->outputs(), [](const ArrayRef& array) { return array.use_count() == 1; }))
      *node = {};
  }
  std::erase_if(nodes, [](const Node& node) { return !node.kernel; });
}

std::vector<Node> take_sparse(std::vector<Node>& nodes, std::span<const ArrayRef> needed) {
  std::vector<Node> taken;
  std::unordered_map<const Array*, ArrayRef> copies;
  for (Node& node : nodes) {
    for (size_t i = 0; !copies.empty() && i < node.inputs().size(); ++i) {
      if (auto copy = copies.find(node.arrays[i].get()); copy != copies.end()) node.arrays[i] = copy->second;
    }
    if (!node.kernel->is_sparse || std::ranges::count(needed, node.arrays.back())) continue;
    const Array* result = taken.emplace_back(node).arrays.back().get();
    copies[result] = node.arrays.back() = new_output(node.kernel, 0);
  }
  drop_dead(taken);
  return taken;
}

std::vector<Node> take_blocked(std::vector<Node>& nodes, std::span<const ArrayRef> needed) {
  std::unordered_set<const Array*> blocked;
  auto waits = [&](const ArrayRef& array) {
    const auto* arriving = std::get_if<Array::Arriving>(&array->state);
    return arriving ? !arriving->arrival->was_awaited() : blocked.contains(array.get());
  };
  for (const Node& node : nodes) {
    if (std::ranges::none_of(node.inputs(), waits)) continue;
    for (const ArrayRef& output : node.outputs()) blocked.insert(output.get());
  }
  if (blocked.empty()) return {};

  for (const ArrayRef& array : needed) blocked.erase(array.get());
  std::vector<Node> taken;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (!node->outputs().empty() && std::ranges::all_of(node->outputs(), waits)) {
      taken.push_back(std::exchange(*node, {}));
    } else {
      for (const ArrayRef& input : node->inputs()) blocked.erase(input.get());
    }
  }
  std::erase_if(nodes, [](const Node& node) { return !node.kernel; });
  std::ranges::reverse(taken);
  return taken;
}

void group_chains(std::vector<Node>& nodes) {
  auto last_heavy =
      std::find_if(nodes.rbegin(), nodes.rend(), [](const Node& node) { return node.kernel->contracts; });
  std::span<Node> tail(last_heavy.base(), nodes.end());
  if (tail.size() < kShortestStretch) return;

  uint64_t pass = new_pass();
  std::vector<char> is_used(tail.size()), is_placed(tail.size());
  for (size_t i = 0; i < tail.size(); ++i) {
    for (const ArrayRef& input : tail[i].inputs()) {
      if (input->mark.pass == pass) is_used[input->mark.slot] = true;
    }
    for (const ArrayRef& output : tail[i].outputs())
      output->mark = {.pass = pass, .slot = static_cast<int>(i)};
  }
  // Depth first from each final result, so that a node comes just before its first use.
  std::vector<Node> ordered;
  std::vector<std::pair<size_t, size_t>> stack;  // A node, and its next input to visit.
  for (size_t root = 0; root < tail.size(); ++root) {
    if (!is_used[root]) stack.emplace_back(root, 0);
    while (!stack.empty()) {
      auto& [index, next] = stack.back();
      if (next == tail[index].inputs().size()) {
        is_placed[index] = true;
        ordered.push_back(std::move(tail[index]));
        stack.pop_back();
      } else if (const auto& mark = tail[index].inputs()[next++]->mark;
                 mark.pass == pass && !is_placed[mark.slot]) {
        stack.emplace_back(mark.slot, 0);
      }
    }
  }
  std::ranges::move(ordered, tail.begin());
}

std::vector<size_t> program_ends(std::span<const Node> nodes) {
  std::vector<size_t> ends;
  append_ends(nodes, 0, nodes.size(), ends);
  return ends;
}

std::vector<size_t> iteration_ends(std::span<const Node> nodes) {
  Repeat repeat = longest_repeat(nodes, 3);
  if (repeat.period == 0) return program_ends(nodes);
  std::vector<size_t> cuts = boundaries(nodes, repeat), ends;
  // The last iteration's temporaries may still be alive, which would make them outputs.
  if (cuts.size() > 2) cuts.pop_back();
  size_t begin = 0;
  for (size_t cut : cuts) append_ends(nodes, std::exchange(begin, cut), cut, ends);
  return ends;
}

}  // namespace systolic::graph
