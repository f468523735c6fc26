// The ranks among which a kernel runs. An executor finds them by the operator's ring_id.
#pragma once

#include "messages.h"
#include "paddle/phi/core/distributed/xccl_comm_context.h"
#include "provide.h"

namespace sim {

struct Ring {
  explicit Ring(const Context& context) {
    auto* found = static_cast<phi::distributed::XCCLCommContext*>(context.GetCommContext());
    require(found, "a communicator with its ring_id");
    comm = static_cast<C_CCLComm>(found->GetXcclComm());
    rank = found->GetRank(), size = found->GetSize();
  }

  std::vector<std::string> gather(const std::string& own) const {
    return trade(comm, std::vector(size, own));
  }

  // Each rank's numbers, of which they may have different counts.
  std::vector<Numbers> gather(const Numbers& own) const {
    std::vector<Numbers> all;
    for (auto& bytes : gather(std::string(reinterpret_cast<const char*>(own.data()), own.size() * 8)))
      memcpy(all.emplace_back(bytes.size() / 8).data(), bytes.data(), bytes.size());
    return all;
  }

  C_CCLComm comm;
  int rank, size;
};

}  // namespace sim
