// Collectives between devices that no interconnect joins: down to the hosts, through Gloo, and up again.
#pragma once

#include "distributed/meeting.h"
#include "graph/exchange.h"
#include "hlo/collective.h"

namespace systolic::distributed {

graph::Array::OnDevice through_gloo(Meeting& meeting, const hlo::Collective& collective,
                                    const graph::Array::OnDevice& input, int device);

}  // namespace systolic::distributed
