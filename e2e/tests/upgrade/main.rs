//! Upgrades from release 0.1.0 to this checkout under traffic, and rolls back, on each broker.
//!
//! Each test has its own API server, because it replaces the CRDs. Sidecars are processes whose config files are
//! updated from their Secrets with different delays, as by kubelets.

mod cluster;
mod pod;
mod routing;
mod stored_groups;
mod stored_messages;
mod traffic;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use e2e::fixtures::Release::{Current, V0_1_0};
use e2e::fixtures::{BrokerKind, Test, run_tests};
use e2e::harness::{ms, secs};
use tokio::time::{Instant, sleep_until};

use self::cluster::{Cluster, ROTATION_GRACE};
use self::stored_messages::StoredMessages;
use self::traffic::Traffic;

fn main() -> ExitCode {
    let tests = BrokerKind::ALL.map(|kind| {
        let name = format!("{kind}::upgrade_fails_no_call_and_rollback_loses_no_message");
        Test::new(name, async move || {
            let cluster = Arc::new(Cluster::start(kind).await?);
            run_scenario(&cluster)
                .await
                .map_err(|error| anyhow!("{error:#}\n{}", cluster.format_logs()))
        })
        .with_timeout(secs(600))
    });
    let mut tests = Vec::from(tests);
    let name = "rabbitmq::group_stored_by_old_release_stays_group";
    tests.push(Test::new(name, stored_groups::verify_stored_groups).with_timeout(secs(600)));
    tests.extend(routing::list_tests());
    run_tests(tests)
}

async fn run_scenario(cluster: &Arc<Cluster>) -> Result<()> {
    cluster.install_release(V0_1_0).await?;
    let checked_after_upgrade = StoredMessages::new(cluster, "first");
    let checked_after_rollback = StoredMessages::new(cluster, "second");
    let stored_after_upgrade = StoredMessages::new(cluster, "third");
    let message_sets = [
        &checked_after_upgrade,
        &checked_after_rollback,
        &stored_after_upgrade,
    ];
    let mut manifests = traffic::build_manifests(cluster.broker.kind());
    manifests.extend(message_sets.iter().flat_map(|set| set.build_manifests()));
    cluster.apply_resources(&manifests).await?;
    cluster.wait_until_all_ready().await?;

    checked_after_upgrade.store(V0_1_0).await?;
    checked_after_rollback.store(V0_1_0).await?;
    let mut traffic = Traffic::new(cluster);
    traffic
        .start_replica(V0_1_0, ms(0), &cluster.read_configs().await?)
        .await?;
    traffic.wait_for_progress("before the upgrade").await?;

    upgrade_under_traffic(cluster, &mut traffic).await?;
    check_new_receive_entry(cluster).await?;
    checked_after_upgrade.verify(Current).await?;
    stored_after_upgrade.store(Current).await?;
    traffic.wait_for_progress("before the rollback").await?;

    // On RabbitMQ, release 0.1.0 closes a responder's connections when it restores its narrower permission pattern,
    // which fails the calls in progress. There the traffic pauses for the rollback.
    let pauses_traffic = cluster.broker.kind() == BrokerKind::RabbitMq;
    if pauses_traffic {
        traffic.stop_and_verify().await?;
        traffic = Traffic::new(cluster);
    }
    cluster.install_release(V0_1_0).await?;
    cluster.wait_until_all_ready().await?;
    if pauses_traffic {
        traffic
            .start_replica(Current, ms(0), &cluster.read_configs().await?)
            .await?;
    }
    traffic.wait_for_configs().await?;
    traffic
        .start_replica(V0_1_0, ms(0), &cluster.read_configs().await?)
        .await?;
    traffic.wait_for_progress("after the rollback").await?;
    traffic.stop_and_verify().await?;
    checked_after_rollback.verify(V0_1_0).await?;
    stored_after_upgrade.verify(V0_1_0).await?;
    cluster.check_sidecar_logs()
}

async fn upgrade_under_traffic(cluster: &Cluster, traffic: &mut Traffic) -> Result<()> {
    let old_configs = cluster.read_configs().await?;
    cluster.install_release(Current).await?;
    let grace_end = Instant::now() + ROTATION_GRACE;

    // A broker checks permissions when a link attaches, so only a new process shows that an old config still works.
    traffic
        .start_replica(V0_1_0, ROTATION_GRACE / 2, &old_configs)
        .await?;
    traffic
        .start_replica(Current, secs(2), &cluster.read_configs().await?)
        .await?;
    traffic.wait_for_progress("during the rotation grace").await?;
    traffic.wait_for_configs().await?;

    sleep_until(grace_end).await;
    cluster.wait_for_resyncs().await?;
    traffic.stop_oldest_replica().await?;
    traffic
        .start_replica(V0_1_0, secs(1), &cluster.read_configs().await?)
        .await?;
    traffic.wait_for_progress("after the rotation grace").await
}

/// On Artemis's stock acceptors, a new `receive` entry must be refused. Every other broker must be all Ready.
async fn check_new_receive_entry(cluster: &Cluster) -> Result<()> {
    cluster
        .apply_resources(&[cluster::build_resource(
            "Endpoint",
            "shop/new",
            "receive: [{queue: orders}]",
        )])
        .await?;
    if cluster.broker.kind() != BrokerKind::Artemis {
        return cluster.wait_until_all_ready().await;
    }
    cluster.wait_until_ready_except_delivery_race("shop/new").await?;
    let config = cluster
        .read_configs()
        .await?
        .remove("shop/new")
        .unwrap_or_default();
    ensure!(
        !config.contains("shop.orders"),
        "the refused entry is in the config: {config}"
    );
    Ok(())
}
