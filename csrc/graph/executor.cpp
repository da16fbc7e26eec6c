#include "graph/executor.h"

#include <algorithm>
#include <ranges>

#include "base/counters.h"
#include "base/host.h"
#include "graph/explain.h"
#include "graph/rehearsal.h"
#include "graph/routine.h"
#include "graph/schedule.h"
#include "runtime/verifier.h"

namespace systolic::graph {
namespace {

bool has_run(const Node& node) { return !node.kernel; }

}  // namespace

void Executor::prune(std::vector<Node>& nodes) {
  failures_.spread_old(nodes);
  drop_dead(nodes);
  if (!has_exchanged_) return;
  for (const Node& node : nodes) {
    for (const ArrayRef& input : node.inputs()) Arrival::settle(*input);
  }
  failures_.spread_old(nodes);
  drop_dead(nodes);
  report_exchanges();
}

void Executor::report_exchanges() {
  auto ended = std::ranges::stable_partition(arrivals_, [](const auto& each) { return !each->has_ended(); });
  std::vector<std::shared_ptr<Arrival>> arrivals(ended.begin(), ended.end());
  arrivals_.erase(ended.begin(), ended.end());
  for (const auto& arrival : arrivals) arrival->report();
}

std::shared_ptr<Arrival> Executor::start_exchange(const Node& node) {
  host::Span span("tpu::collective");
  has_exchanged_ = true;
  for (const ArrayRef& input : node.inputs()) {
    Arrival::settle(*input);
    input->is_lent = true;
  }
  if (Rehearsal* rehearsal = Rehearsal::current()) return rehearsal->exchange(node, device_);

  Exchange::Work work{node.kernel, node.site, {}, device_, std::make_shared<Arrival>()};
  for (const ArrayRef& input : node.inputs()) work.inputs.push_back(buffer_of(*input));
  std::shared_ptr<Arrival> arrival = work.arrival;
  node.kernel->exchange->start(std::move(work));
  if (!node.kernel->exchange->is_private()) arrivals_.push_back(arrival);
  return arrival;
}

Array::OnDevice Executor::buffer_of(Array& array) const {
  array.require_success();
  if (const auto* scalar = std::get_if<Array::Scalar>(&array.state)) {
    return runtime::Buffer::upload(reinterpret_cast<const std::byte*>(&scalar->bits), {}, array.type,
                                   device_);
  }
  if (std::holds_alternative<Array::OnHost>(array.state)) argument(array, array.type);
  return std::get<Array::OnDevice>(array.state);
}

void Executor::wait() {
  for (const auto& arrival : arrivals_) arrival->wait_for_end();
  report_exchanges();
  stream_.wait(/*for_all=*/true);
}

bool Executor::is_idle() { return std::ranges::all_of(arrivals_, &Arrival::has_ended) && stream_.is_idle(); }

void Executor::run(std::vector<Node>& nodes, const std::vector<size_t>& ends, bool exact, bool throttles) {
  if (ends.empty()) return failures_.undo_updates();
  failure_.reset();
  if (!planner_ || planner_->is_exact() != exact || planner_->is_full()) planner_.emplace(exact);
  try {
    run_around_failures(std::span(nodes).first(ends.back()), ends, *planner_);
  } catch (...) {
    failures_.undo_updates();
    std::erase_if(nodes, has_run);
    throw;
  }
  failures_.undo_updates();
  std::erase_if(nodes, has_run);
  if (throttles) stream_.throttle();
  if (failure_) throw *failure_;
}

void Executor::run_around_failures(std::span<Node> nodes, const std::vector<size_t>& ends, Planner& planner) {
  const pjrt::Topology* target = runtime::verification_target();
  Rehearsal* rehearsal = always_runs_ ? nullptr : Rehearsal::current();
  bool exact = planner.is_exact();
  uint64_t pass = new_pass();
  std::vector<std::pair<Segment, Planned>> programs;
  for (size_t begin = 0; size_t end : ends) {
    Segment segment(nodes.subspan(begin, end - begin), pass);
    forecast_.note(segment);
    Planned planned = planner.plan(segment);
    if (!rehearsal) planned.program->prepare(target);
    programs.emplace_back(std::move(segment), std::move(planned));
    begin = end;
  }

  for (auto& [segment, planned] : programs) {
    if (rehearsal) {
      rehearsal->launch(segment, planned, device_);
      continue;
    }
    try {
      const pjrt::Executable& executable = planned.program->await(target, device_);
      if (auto provenance = planned.program->take_provenance())
        note_new_program(segment, *planned.plan, *provenance);
      launch(segment, planned, executable);
    } catch (const Error& error) {
      // Halve the program until the operator at fault stands alone.
      std::span<Node> failed = segment.nodes;
      if (failed.size() > 1) {
        rerun(failed.first(failed.size() / 2), exact);
        rerun(failed.subspan(failed.size() / 2), exact);
        if (!failure_) failure_ = error;
      } else if (failed[0].kernel->parts) {
        run_apart(failed[0], exact);
        if (!failure_) failure_ = error;
      } else {
        Node& node = failed[0];
        auto cause = std::make_shared<const Error>(
            error.fault(), format("{}: {}{}", *node.kernel->name, error.what(), node.where()));
        failures_.spoil(node, cause);
        if (!failure_) failure_ = *cause;
      }
      return rerun({failed.end(), nodes.end()}, exact);
    }
  }
}

void Executor::run_apart(Node& whole, bool exact) {
  Arrays outputs(whole.outputs().begin(), whole.outputs().end());
  std::vector<Node> parts = whole.kernel->parts->instantiate(whole.inputs(), outputs);
  // The whole keeps its inputs from being donated, so it can run again if this is interrupted.
  rerun(parts, exact);
  auto is_lost = [](const ArrayRef& output) { return std::holds_alternative<Array::Failed>(output->state); };
  for (const ArrayRef& output : outputs | std::views::filter(is_lost)) failures_.note_update(whole, output);
  whole = {};
}

void Executor::rerun(std::span<Node> nodes, bool exact) {
  std::vector<Node> live(std::make_move_iterator(nodes.begin()), std::make_move_iterator(nodes.end()));
  failures_.spread(live);
  drop_dead(live);
  std::ranges::move(live, nodes.begin());
  nodes = nodes.first(live.size());
  Planner planner(exact);
  run_around_failures(nodes, program_ends(nodes), planner);
}

PJRT_Buffer* Executor::argument(Array& array, const std::shared_ptr<const hlo::Type>& type) const {
  const hlo::Dims& dims = array.type->dims;
  if (const auto* bytes = std::get_if<Array::OnHost>(&array.state)) {
    array.state = runtime::Buffer::upload((*bytes)->bytes.data(), dims, type, device_);
  }
  auto& buffer = std::get<Array::OnDevice>(array.state);
  if (buffer->type()->dims != type->dims) {
    // The padding changes rarely, at a bucket's edge. Going through the host spares a compile.
    std::vector<std::byte> bytes(array.type->bytes());
    buffer->download(bytes.data(), dims);
    buffer = runtime::Buffer::upload(bytes.data(), dims, type, device_);
  }
  return buffer->handle();
}

void Executor::launch(Segment& segment, const Planned& planned, const pjrt::Executable& executable) {
  host::Span span("tpu::launch");
  const auto& [plan, program] = planned;
  std::vector<PJRT_Buffer*> arguments;
  arguments.reserve(segment.inputs.size() + 1);
  for (size_t i = 0; i < segment.inputs.size(); ++i)
    arguments.push_back(argument(*segment.inputs[i], program->parameters()[i]));
  segment.words.insert(segment.words.end(), plan->words.begin(), plan->words.end());
  std::vector<pjrt::Buffer> results = stream_.launch(program->fingerprint(), executable, std::move(arguments),
                                                     segment.words, segment.outputs.size(), segment.checks());
  counters.donations += program->donations();
  // Donated memory must leave the account before the results enter it.
  for (hlo::Alias alias : segment.aliases) segment.inputs[alias.parameter]->state = Array::Pending{};
  for (size_t i = 0; i < results.size(); ++i) {
    segment.outputs[i]->state =
        std::make_shared<runtime::Buffer>(std::move(results[i]), program->results()[i], device_);
  }
  std::ranges::fill(segment.nodes, Node{});
}

}  // namespace systolic::graph
