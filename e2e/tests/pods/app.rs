//! Test applications: pods that run shell scripts with curl.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{ProtonMessage, TestBroker, retry_until_ok, retry_until_ok_within};
use e2e::node::SHELL_IMAGE;
use serde_json::{Value, json};

use crate::namespace::{TestNamespace, find_condition, iter_array};

/// Allows for the backoff of the kubelet after a failed start, and of a ReplicaSet after a rejected pod.
pub const POD_TIMEOUT: Duration = Duration::from_secs(180);

pub const IDLE_SCRIPT: &str = "trap exit TERM; sleep infinity & wait";

/// Sends 1, 2, 3… to `orders`, and prints each number with its status.
pub const SENDER_SCRIPT: &str = r#"
trap exit TERM
until [ -e /tmp/stop ]; do
  n=$((n + 1))
  echo $n $(curl -s -o /dev/null -w '%{http_code}' -d $n $QUEUESIDE_URL/v1/send/orders)
  sleep 0.3
done
echo stopped
sleep infinity & wait
"#;

/// Returns a command that sends `body` to `orders` once, without retries.
pub fn format_send_command(body: &str) -> String {
    format!("curl -sSf -d {body} $QUEUESIDE_URL/v1/send/orders")
}

/// Builds a container that meets the `restricted` level with its own settings, so the sidecar cannot inherit them
/// from the pod.
pub fn build_container(name: &str, script: &str) -> Value {
    let security = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    json!({"name": name, "image": SHELL_IMAGE, "command": ["sh", "-ec", script], "securityContext": security})
}

pub fn build_pod(name: &str, endpoint: &str, script: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"queueside.dev/endpoint": endpoint, "app": name}},
        "spec": {"containers": [build_container("app", script)]},
    })
}

/// Builds a Deployment, Job or other workload of `kind` with `build_pod` as its template.
pub fn build_workload(kind: &str, mut pod: Value) -> Value {
    let name = pod["metadata"]["name"].take();
    let mut template = json!({"metadata": pod["metadata"], "spec": pod["spec"]});
    let (api_version, spec) = if kind.ends_with("Job") {
        template["spec"]["restartPolicy"] = "Never".into();
        let job = json!({"backoffLimit": 0, "template": template});
        (
            "batch/v1",
            if kind == "Job" {
                job
            } else {
                json!({"schedule": "@yearly", "jobTemplate": {"spec": job}})
            },
        )
    } else {
        let mut spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template});
        if kind == "StatefulSet" {
            spec["serviceName"] = name.clone();
        }
        ("apps/v1", spec)
    };
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn is_ready(pod: &Value) -> bool {
    find_condition(pod, "Ready")["status"] == "True" && pod["metadata"]["deletionTimestamp"].is_null()
}

pub fn count_restarts(pod: &Value) -> u64 {
    let statuses = iter_array(&pod["status"]["initContainerStatuses"])
        .chain(iter_array(&pod["status"]["containerStatuses"]));
    statuses
        .filter_map(|status| status["restartCount"].as_u64())
        .sum()
}

pub struct App<'a> {
    pub namespace: &'a TestNamespace,
    pub name: String,
}

impl App<'_> {
    fn get_api_path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace.name, self.name)
    }

    pub async fn get_pod(&self) -> Result<Value> {
        self.namespace.cluster.get(&self.get_api_path()).await
    }

    pub async fn wait_until_ready(&self) -> Result<()> {
        retry_until_ok_within(POD_TIMEOUT, &format!("pod {} to be ready", self.name), || async {
            ensure!(is_ready(&self.get_pod().await?));
            Ok(())
        })
        .await
    }

    pub async fn ensure_never_restarted(&self) -> Result<()> {
        let pod = self.get_pod().await?;
        ensure!(is_ready(&pod) && count_restarts(&pod) == 0, "{}", pod["status"]);
        Ok(())
    }

    /// Runs `script` in the application's container.
    pub async fn run_script(&self, script: &str) -> Result<String> {
        let exec = [
            "-n",
            &self.namespace.name,
            "exec",
            &self.name,
            "-c",
            "app",
            "--",
            "sh",
            "-ec",
            script,
        ];
        self.namespace.cluster.node.kubectl().run(&exec).await
    }

    /// Sends a POST request to the sidecar and returns the status.
    pub async fn post(&self, path: &str, body: &str) -> Result<String> {
        self.run_script(&format!(
            r#"curl -s -o /dev/null -w '%{{http_code}}' -d '{body}' "$QUEUESIDE_URL{path}""#
        ))
        .await
    }

    pub async fn read_log(&self, container: &str) -> Result<String> {
        self.namespace
            .cluster
            .get_text(&format!("{}/log?container={container}", self.get_api_path()))
            .await
    }

    pub async fn wait_for_log(&self, container: &str, text: &str, count: usize) -> Result<String> {
        retry_until_ok(&format!("{container} to log {text:?} {count} times"), || async {
            let log = self.read_log(container).await?;
            ensure!(log.matches(text).count() >= count);
            Ok(log)
        })
        .await
    }

    /// Waits until [`SENDER_SCRIPT`] has logged `status` another `count` times.
    pub async fn wait_for_more_statuses(&self, status: u16, count: usize) -> Result<()> {
        let line = format!(" {status}\n");
        let current_count = self.read_log("app").await?.matches(&line).count();
        self.wait_for_log("app", &line, current_count + count).await?;
        Ok(())
    }

    /// Stops [`SENDER_SCRIPT`] after three more sends, and checks that the broker has every confirmed message.
    /// Returns the statuses of the failed sends.
    pub async fn stop_and_list_failed_sends(&self, broker: &TestBroker) -> Result<Vec<String>> {
        self.wait_for_more_statuses(200, 3).await?;
        self.run_script("touch /tmp/stop").await?;
        let log = self.wait_for_log("app", "stopped", 1).await?;
        let results = log.lines().filter_map(|line| line.split_once(' '));
        let (confirmed, failed): (Vec<_>, Vec<_>) = results.partition(|(_, status)| *status == "200");

        let queue = self.namespace.get_name_on_broker("orders");
        let depth = usize::try_from(broker.get_depth(&queue).await?)?;
        let stored = broker
            .connect_client()
            .await?
            .receive_exactly(&broker.get_queue_address(&queue), depth)
            .await?;
        let stored: BTreeSet<_> = stored.iter().map(ProtonMessage::body_text).collect();
        for (number, _) in confirmed {
            stored
                .get(number)
                .with_context(|| format!("message {number} was confirmed but is not on the broker"))?;
        }
        self.ensure_never_restarted().await?;
        Ok(failed.into_iter().map(|(_, status)| status.to_owned()).collect())
    }

    pub async fn ensure_no_send_failed(&self) -> Result<()> {
        let failed = self
            .stop_and_list_failed_sends(&self.namespace.cluster.broker)
            .await?;
        ensure!(failed.is_empty(), "sends failed with {failed:?}");
        Ok(())
    }
}
