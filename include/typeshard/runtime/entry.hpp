// What every operation does first and last: validate its handles, and update the digests by which ranks are compared.
// In checking mode, it compares them at once.
#pragma once

#include <initializer_list>
#include <string>

#include "typeshard/core/hash.hpp"
#include "typeshard/runtime/array.hpp"
#include "typeshard/runtime/redistribute.hpp"

namespace typeshard::detail {

// Fails on every member of the group over `axes` unless all give the same digest. Not counted as traffic.
TYPESHARD_COLD inline void verify_equal(const DeviceMesh& mesh, Mask axes, Digest digest, const char* what,
                                        const std::string& subject, const CallSite& site) {
  Rank& rank = mesh.rank();
  const OpScope apart(rank, Lineage{});
  const Traffic traffic = rank.traffic();
  const Array own = allocate_bytes(mesh, sizeof digest, site);
  rank.queue().upload(dense_copy(1), sizeof digest, reinterpret_cast<const std::byte*>(&digest), own->data);
  const Array all = gather_bytes(*own, axes, mix_text(mix_text(0, what), site.operation), site);
  rank.traffic() = traffic;
  for (Index i = 0; i < all->layout.extent[0]; ++i) {
    Digest other = 0;
    rank.queue().download(all->data + i * 8, reinterpret_cast<std::byte*>(&other), sizeof other);
    if (other == digest) continue;
    const int peer = mesh.rank_at(group_member(mesh.grid().layout, axes, mesh.coordinate(), i));
    fail_on(rank.index(), site, join({"typeshard: ranks differ in their ", what, ", which must be the same on all"}),
            join({subject, " differs on rank ", peer}));
  }
}

// A collective of the mesh that only compares a lineage. Not counted as traffic.
TYPESHARD_COLD inline void verify_lineage(const DeviceMesh& mesh, const Lineage& lineage, const CallSite& site) {
  const OpScope scope(mesh.rank(), lineage);
  const Traffic traffic = mesh.rank().traffic();
  const Array nothing = allocate_bytes(mesh, 4, site);
  fill_identity(*nothing, Reduction::sum);
  gather_bytes(*nothing, ~Mask{0}, mix_text(0, site.operation), site);
  mesh.rank().traffic() = traffic;
}

TYPESHARD_COLD inline void verify_sizes(const DeviceMesh& mesh, const Layout& layout, const CallSite& site) {
  verify_equal(mesh, ~Mask{0}, mix_layout(0, layout), "sizes", describe(layout, mesh.names()), site);
}

TYPESHARD_COLD inline void verify_replicas(const TensorImpl& x, const CallSite& site) {
  if (!has_replicas(x.layout)) return;
  verify_equal(x.mesh, replica_axes(x.layout), digest_of(x), "replicated data", describe(x.layout, x.mesh.names()),
               site);
}

// Scalars, keys and sizes that are arguments of an operation, as their bits.
[[gnu::noinline]] inline void check_arguments(const DeviceMesh& mesh, std::initializer_list<Digest> arguments,
                                              const CallSite& site) {
  Digest digest = 0;
  for (const Digest argument : arguments) digest = mix(digest, argument);
  if (OpScope* scope = OpScope::of_user(mesh.rank())) scope->add_argument(digest);
  if (mesh.rank().checks()) verify_equal(mesh, ~Mask{0}, digest, "scalars, keys or sizes", "an argument", site);
}

inline Digest argument_bits(double value) { return __builtin_bit_cast(Digest, value); }
inline Digest argument_bits(Index value) { return static_cast<Digest>(value); }
inline Digest argument_bits(int value) { return static_cast<Digest>(value); }
inline Digest argument_bits(Digest value) { return value; }

// What an operation's `digest` returns.
template <class... Arguments>
Digest digest_of_arguments(Arguments... arguments) {
  Digest digest = 1;
  ((digest = mix(digest, argument_bits(arguments))), ...);
  return digest;
}

// x must lie on `mesh`.
inline void enter_operand(const Array& x, const DeviceMesh& mesh, const CallSite& site, bool may_be_strided = false) {
  if (!x || &x->mesh != &mesh || x->is_away() || (x->strides != nullptr && !may_be_strided)) {
    refuse_meshes(mesh, usable(x, site).mesh, site);
  }
  if (OpScope* scope = OpScope::of_user(mesh.rank())) scope->add_operand(*x);
  if (!mesh.rank().checks()) return;
  verify_sizes(mesh, x->layout, site);
  verify_replicas(*x, site);
}

// Returns the operands' common mesh. Null operands are optional ones that were left out.
[[gnu::noinline]] inline const DeviceMesh& enter(std::initializer_list<const Array*> operands, const CallSite& site) {
  const DeviceMesh& mesh = described(**operands.begin(), site).mesh;
  for (const Array* operand : operands) {
    if (operand != nullptr) enter_operand(*operand, mesh, site);
  }
  return mesh;
}

// The same for the one operand of a redistribution, which may be strided.
[[gnu::noinline]] inline const DeviceMesh& enter_source(const Array& x, const CallSite& site) {
  enter_operand(x, described(x, site).mesh, site, true);
  return x->mesh;
}

// An operation on x, by its name.
[[gnu::noinline]] inline OpScope scope_of(const Array& x, const CallSite& site) {
  return {described(x, site).rank(), site, mix_text(0, site.operation)};
}

// Ends the operation of `scope`, for each of its results.
inline void finish(const OpScope& scope, TensorImpl& result, const CallSite& site) {
  scope.finish(result);
  if (result.rank().checks()) verify_lineage(result.mesh, result.lineage, site);
}

inline Array finished(const OpScope& scope, Array result, const CallSite& site) {
  finish(scope, *result, site);
  return result;
}

}  // namespace typeshard::detail
