//! Tests the chart, the images and the injector on one shared node that runs real pods.

mod app;
mod chart;
mod cluster;
mod control_plane;
mod credentials;
mod demo;
mod getting_started;
mod gitops;
mod injection;
mod installation;
mod lifecycle;
mod namespace;
mod observability;
mod platforms;
mod references;
mod resource_policies;
mod tls;
mod user_roles;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use e2e::fixtures::{BrokerKind, Test, run_tests};
use e2e::node::is_root;
use tokio::sync::RwLock;

use self::cluster::Cluster;
use self::namespace::TestNamespace;

/// Includes the wait for the node and for [`OPERATOR_LOCK`].
const TEST_TIMEOUT: Duration = Duration::from_secs(20 * 60);

/// Tests that stop or replace the operator hold this lock exclusively.
static OPERATOR_LOCK: RwLock<()> = RwLock::const_new(());

#[derive(Clone, Copy, PartialEq)]
enum Isolation {
    Shared,
    Exclusive,
}

fn create_node_test(
    name: &str,
    isolation: Isolation,
    body: impl AsyncFnOnce(&TestNamespace) -> Result<()> + Send + 'static,
) -> Test {
    let run = async move || {
        if !is_root() {
            bail!("the pod tests need root, and with CI=true they may not be skipped");
        }
        let _shared_guard = if isolation == Isolation::Shared {
            Some(OPERATOR_LOCK.read().await)
        } else {
            None
        };
        let _exclusive_guard = if isolation == Isolation::Exclusive {
            Some(OPERATOR_LOCK.write().await)
        } else {
            None
        };
        let namespace = TestNamespace::new(Cluster::get_shared().await?).await?;
        let result = body(&namespace).await;
        namespace.finish(result).await
    };
    Test::new(name, run)
        .with_timeout(TEST_TIMEOUT)
        .with_ignored_flag(should_skip_pod_tests())
}

fn should_skip_pod_tests() -> bool {
    !is_root() && !std::env::var("CI").is_ok_and(|ci| ci == "true")
}

macro_rules! on_node {
    ($isolation:expr; $($module:ident::$test:ident),* $(,)?) => {
        [$(create_node_test(concat!(stringify!($module), "::", stringify!($test)), $isolation, $module::$test)),*]
    };
}

macro_rules! anywhere {
    ($($module:ident::$test:ident),* $(,)?) => {
        [$(Test::new(concat!(stringify!($module), "::", stringify!($test)), $module::$test)),*]
    };
}

fn main() -> ExitCode {
    // The slowest tests are first.
    let mut tests = Vec::from(on_node![Isolation::Shared;
        tls::replaced_password_and_client_certificate_work_after_old_ones_are_revoked,
        credentials::rotation_fails_no_request_and_exposes_no_password,
        installation::injection_continues_during_certificate_renewal,
        lifecycle::broker_outage_does_not_restart_pods_or_remove_them_from_service,
        observability::prometheus_finds_data_for_every_panel_and_alert,
        lifecycle::endpoint_change_reaches_running_pod_without_failed_requests,
        lifecycle::unreadable_config_keeps_previous_config_active,
        lifecycle::pod_applied_before_endpoint_starts_when_endpoint_is_ready,
        lifecycle::terminating_app_receives_nothing_new_but_can_send_and_ack,
        lifecycle::killed_sidecar_restarts_without_restarting_app,
        lifecycle::pod_sends_through_artemis_and_classic,
        lifecycle::job_that_sends_immediately_completes,
        lifecycle::mesh_proxy_starting_after_sidecar_causes_no_deadlock,
        injection::sidecar_meets_restricted_level_and_has_no_service_account_token,
        injection::copy_of_injected_pod_has_one_working_sidecar,
        injection::host_network_pod_gets_socket_accessible_to_any_user,
        injection::annotations_set_sidecar_ports_resources_and_log_level,
        injection::missing_endpoint_and_invalid_annotation_are_reported_for_every_workload,
        credentials::pod_credentials_cannot_access_unlisted_queue,
        installation::operator_and_built_in_roles_have_minimal_permissions,
        installation::chart_notes_lead_to_first_message,
        installation::examples_pass_server_side_validation,
        getting_started::getting_started_page_leads_to_first_message,
        observability::alert_rules_pass_promtool_tests,
    ]);
    tests.extend(anywhere![
        user_roles::namespace_admin_writes_brokers_only_with_explicit_value,
        resource_policies::pod_is_admitted_where_default_sidecar_would_be_rejected,
        resource_policies::guaranteed_pod_stays_guaranteed_unless_annotation_lowers_request,
        resource_policies::lowered_limit_is_reported_and_unworkable_limit_is_refused_by_name,
        resource_policies::generated_limit_ranges_admit_sidecar_wherever_they_admit_app,
        references::misspelled_queue_in_live_endpoint_is_applied_with_warning,
        references::every_kind_of_reference_is_checked,
        references::warning_reveals_only_names_that_other_namespace_shares,
        references::resources_and_workloads_are_applied_while_webhook_is_down,
        gitops::helm_waits_while_no_operator_runs,
        gitops::helm_succeeds_only_when_resources_are_ready,
        gitops::argo_health_check_follows_ready_condition,
        platforms::upgrade_changes_watched_namespaces_after_aks_has_edited_selectors,
        platforms::restored_secret_gets_new_endpoint_as_owner,
        platforms::host_network_operator_avoids_kubelet_port_and_rolls_out_without_spare_node,
        chart::rendering_is_deterministic,
        chart::packaged_chart_is_complete_and_uses_images_of_this_version,
        chart::oldest_supported_kubernetes_accepts_chart_and_examples,
        chart::invalid_value_is_rejected_by_name,
        chart::image_and_resource_values_reach_operator_deployment,
    ]);
    for kind in BrokerKind::ALL {
        let run = async move || {
            let _shared_guard = OPERATOR_LOCK.read().await;
            demo::runs_as_plain_processes(kind).await
        };
        tests.push(
            Test::new(format!("demo::runs_as_plain_processes_on_{kind}"), run).with_timeout(TEST_TIMEOUT),
        );
    }
    tests.extend(on_node![Isolation::Exclusive;
        installation::removed_ca_bundle_is_restored,
        installation::standby_takes_over_when_leader_is_deleted,
        installation::stopped_operator_blocks_only_labelled_pods,
        installation::upgrade_under_traffic_adds_crd_and_disturbs_no_pod,
        installation::uninstall_keeps_resources_and_reinstall_can_watch_one_namespace,
        demo::demo_runs_in_pods_as_root_and_cleans_up,
    ]);
    let exit_code = run_tests(tests);
    if should_skip_pod_tests() {
        eprintln!(
            "{0}\nTHE POD TESTS WERE SKIPPED: they need root.\n{0}\n",
            "!".repeat(44)
        );
    }
    exit_code
}
