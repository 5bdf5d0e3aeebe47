// Checks before a save that the ranks agree on each tensor's lineage and on its replicas, of which only one is stored.
#pragma once

#include <string>

#include "typeshard/runtime/entry.hpp"

namespace typeshard::detail {

class SavedTensors {
 public:
  SavedTensors(const DeviceMesh& mesh, const CallSite& site) : mesh_(mesh), site_(site) {}

  TYPESHARD_COLD void add(const std::string& name, const TensorImpl& x) {
    OpScope scope(x.rank(), site_, mix_text(0, name.c_str()));
    scope.add_operand(x);
    if (has_replicas(x.layout)) scope.add_data(x);
    x.rank().log().merge(all_, within_copies(scope.lineage(), x.mesh), MergeOrder::any);
  }

  // Collective.
  void verify() const { verify_lineage(mesh_, all_, site_); }

 private:
  const DeviceMesh& mesh_;
  CallSite site_;
  Lineage all_;
};

}  // namespace typeshard::detail
