// What surrounds the fragments of docs/dry-runs.md, for tests/tools/docs.py.
// snippet: #include <typeshard/dry_run.hpp>

struct dp : Axis<"dp"> {};
struct tp : Axis<"tp"> {};

struct Trainer {
  explicit Trainer(const Mesh<Dry, dp, tp>& mesh);
  void step();
};

void estimate() {
  // snippet: DryReport report
}
