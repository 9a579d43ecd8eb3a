//! Snapshot tests of the user-facing names: no name that has been released may change or disappear.
//!
//! Each test collects one category of names from the real programs and compares it with two files:
//!
//! - `released/<category>.txt` lists the names of the last release. A missing name fails the test.
//! - `added/<category>.txt` lists the names added since. An unlisted name fails the test, so that every addition
//!   is deliberate.
//!
//! To accept additions, run this command and review the diff:
//!
//! ```sh
//! QUEUESIDE_RECORD_NAMES=added cargo test --workspace --test operator public_names
//! ```
//!
//! At a release, use `QUEUESIDE_RECORD_NAMES=released`, which moves the additions to `released/`. Neither mode ever
//! removes a released name.

mod flags;
mod metrics;
mod operator;
mod schemas;
mod sidecar;
mod snapshot;

use e2e::fixtures::Test;

use self::snapshot::{Names, Snapshot};
use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    add_snapshot_test(suite, "flags", flags::collect_flags);
    add_snapshot_test(suite, "crds", schemas::collect_crd_names);
    add_snapshot_test(suite, "openapi", sidecar::collect_openapi_names);
    add_snapshot_test(suite, "config", sidecar::collect_config_names);
    add_snapshot_test(suite, "proto", collect_proto_names);
    suite.add_for_brokers(
        &[RabbitMq],
        test_cases![
            released_sidecar_metrics_exist,
            released_operator_reasons_and_metrics_exist
        ],
    );
}

/// Adds a test that needs neither a broker nor an API server.
fn add_snapshot_test(
    suite: &mut Suite,
    category: &'static str,
    collect_names: impl AsyncFnOnce() -> Result<Names> + Send + 'static,
) {
    let test = async move || Snapshot::load(category)?.verify(&collect_names().await?);
    suite.add_standalone(Test::new(
        format!("public_names::released_{category}_names_exist"),
        test,
    ));
}

/// Returns the services, messages, fields and enum values that `build.rs` read from `queueside.proto`.
async fn collect_proto_names() -> Result<Names> {
    let names = include_str!(concat!(env!("OUT_DIR"), "/proto_names.txt"));
    Ok(names.lines().map(str::to_owned).collect())
}

async fn released_sidecar_metrics_exist(context: &OperatorTestContext) -> Result<()> {
    let context = e2e::harness::TestContext::new(context.broker.clone())?;
    let sidecar = sidecar::run_workload(&context).await?;
    metrics::verify_metrics("sidecar", async || sidecar.scrape_metrics().await).await
}

async fn released_operator_reasons_and_metrics_exist(context: &OperatorTestContext) -> Result<()> {
    operator::provoke_reasons(context).await?;
    Snapshot::load("reasons")?
        .wait_and_verify(async || operator::collect_reasons(context).await)
        .await?;
    metrics::verify_metrics("operator", async || context.scrape_metrics().await).await
}
