//! API servers with the chart installed and no node, for tests of admission that need no running pod.

use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{ApiServer, Operator, SharedFixture, allocate_port, retry_until_ok, run_command};
use e2e::harness::IntoSpec;
use e2e::node::Tools;
use serde_json::{Value, json};

use crate::app::build_pod;
use crate::chart::render_objects;
use crate::namespace::iter_array;

pub const HELM_UPGRADE: &str =
    "helm upgrade --install queueside charts/queueside -n queueside --set registry=localhost";

pub struct ControlPlane {
    operator: Option<Operator>,
    client: kube::Client,
    tools: Tools,
    api: ApiServer,
}

impl ControlPlane {
    /// Returns a control plane whose operator is a process with the chart's arguments and service account.
    pub async fn get_with_operator() -> Result<Arc<Self>> {
        static PLANE: SharedFixture<ControlPlane> = SharedFixture::new();
        PLANE
            .get_or_start(|| async { Self::start().await?.start_operator().await })
            .await
    }

    /// Returns a control plane on which Helm has installed the chart for the namespace `default`. No operator runs.
    pub async fn get_without_operator() -> Result<Arc<Self>> {
        static PLANE: SharedFixture<ControlPlane> = SharedFixture::new();
        PLANE
            .get_or_start(|| async {
                let plane = Self::start().await?;
                plane
                    .run_shell(&format!("{HELM_UPGRADE} --set 'watchNamespaces={{default}}'"))
                    .await?;
                plane.wait_for_crds().await?;
                Ok(plane)
            })
            .await
    }

    async fn start() -> Result<Self> {
        let api = ApiServer::start().await?;
        api.kubectl().run(&["create", "namespace", "queueside"]).await?;
        Ok(Self {
            operator: None,
            client: api.create_client().await?,
            tools: Tools::install().await?,
            api,
        })
    }

    async fn wait_for_crds(&self) -> Result<String> {
        let list_kinds = "rm -rf \"$KUBECACHEDIR\"; kubectl get qsb,qsq,qst,qse";
        retry_until_ok("the CRDs", || self.run_shell(list_kinds)).await
    }

    async fn start_operator(mut self) -> Result<Self> {
        let port = allocate_port()?;
        let mut objects = render_objects("").await?;
        let mut arguments = vec![format!("--webhook-listen=127.0.0.1:{port}")];
        for object in &mut objects {
            match object["kind"].as_str() {
                Some("Service") => {
                    object["spec"] = json!({"type": "ExternalName", "externalName": "localhost"})
                }
                Some("MutatingWebhookConfiguration") => {
                    for webhook in object["webhooks"].as_array_mut().into_iter().flatten() {
                        webhook["clientConfig"]["service"]["port"] = port.into();
                        // A slow machine must not make the API server ignore a webhook.
                        webhook["timeoutSeconds"] = 30.into();
                    }
                }
                Some("Deployment") => {
                    let flags =
                        iter_array(&object["spec"]["template"]["spec"]["containers"][0]["args"]).skip(1);
                    let flags = flags
                        .filter_map(Value::as_str)
                        .filter(|flag| !flag.contains("-listen="));
                    arguments.extend(flags.map(str::to_owned));
                }
                _ => {}
            }
        }
        self.api.kubectl().apply_all(&objects).await?;
        self.wait_for_crds().await?;

        let token = self
            .run_shell("kubectl -n queueside create token queueside-operator --duration=6h")
            .await?;
        let mut kubeconfig: Value = fs::read_to_string(self.api.kubeconfig())?.parse()?;
        kubeconfig["users"][0]["user"]["token"] = token.trim().into();
        kubeconfig["contexts"][0]["context"]["namespace"] = "queueside".into();
        let path = self.api.kubeconfig().with_file_name("operator.kubeconfig");
        fs::write(&path, kubeconfig.to_string())?;
        self.operator =
            Some(Operator::start(&path, &Vec::from_iter(arguments.iter().map(String::as_str))).await?);

        let try_injection = || async {
            let pod = self
                .admit_pod("default", &build_pod("trial", "trial", "true"))
                .await?;
            ensure!(pod["spec"]["initContainers"].is_array(), "the pod got no sidecar");
            Ok(())
        };
        retry_until_ok("the injector", try_injection)
            .await
            .with_context(|| self.read_operator_log())?;
        Ok(self)
    }

    pub fn read_operator_log(&self) -> String {
        self.operator
            .as_ref()
            .map(|operator| operator.read_log_tail())
            .unwrap_or_default()
    }

    /// Runs `line` with this cluster's `kubectl` and `helm`, and returns its standard output and standard error.
    pub async fn run_shell(&self, line: &str) -> Result<String> {
        self.run_shell_with_input(line, "").await
    }

    pub async fn run_shell_with_input(&self, line: &str, input: &str) -> Result<String> {
        let mut shell = self.tools.create_shell_command(&format!(
            "output=$({{ {line}; }} 2>&1) && echo \"$output\" || {{ echo \"$output\" >&2; false; }}"
        ));
        shell.env("KUBECONFIG", self.api.kubeconfig()).env(
            "KUBECACHEDIR",
            self.api.kubeconfig().with_file_name("shell-cache"),
        );
        run_command(&mut shell, input).await
    }

    /// Runs `kubectl apply` with `flags`, and returns its warnings.
    pub async fn apply(&self, namespace: &str, flags: &str, manifests: &[Value]) -> Result<Vec<String>> {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": manifests});
        let line = format!("kubectl -n {namespace} apply {flags} -f -");
        let output = self.run_shell_with_input(&line, &list.to_string()).await?;
        let warnings = output.lines().filter_map(|line| line.strip_prefix("Warning: "));
        Ok(warnings.map(str::to_owned).collect())
    }

    /// Sends one request to the API server, which is much cheaper than running kubectl.
    pub async fn send_request(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let content_type = if method == "PATCH" {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let body = if body.is_null() {
            Vec::new()
        } else {
            serde_json::to_vec(body)?
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", content_type);
        Ok(self.client.request(request.body(body)?).await?)
    }

    pub async fn get_resource(&self, namespace: &str, plural: &str, name: &str) -> Result<Value> {
        let path = format!("/apis/queueside.dev/v1alpha1/namespaces/{namespace}/{plural}/{name}");
        self.send_request("GET", &path, &Value::Null).await
    }

    /// Waits until the resource's Ready condition has `reason`, and returns the resource.
    pub async fn wait_for_reason(
        &self,
        namespace: &str,
        plural: &str,
        name: &str,
        reason: &str,
    ) -> Result<Value> {
        let check_reason = async || {
            let resource = self.get_resource(namespace, plural, name).await?;
            let status = &resource["status"];
            ensure!(
                status["conditions"][0]["reason"] == reason,
                "the status is {status}"
            );
            Ok(resource)
        };
        retry_until_ok(&format!("the reason {reason} on {name}"), check_reason).await
    }

    /// Creates a namespace with a random name.
    pub async fn create_namespace(&self) -> Result<String> {
        let name = format!("t{:08x}", fastrand::u32(..));
        self.send_request("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name}}))
            .await?;
        Ok(name)
    }

    /// Creates `pod` as a dry run, and returns it as it would be stored.
    pub async fn admit_pod(&self, namespace: &str, pod: &Value) -> Result<Value> {
        self.send_request(
            "POST",
            &format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"),
            pod,
        )
        .await
    }
}

pub fn build_resource(kind: &str, name: &str, spec: impl IntoSpec) -> Value {
    json!({"apiVersion": "queueside.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec.into_json()})
}

/// Builds the Broker `main`, which the operator never connects to, and its Secret, the Queue `emails` and the
/// Endpoint `mailer`.
pub fn build_mailer_manifests() -> Vec<Value> {
    vec![
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login"}, "stringData": {"username": "a", "password": "b"}}),
        build_resource(
            "Broker",
            "main",
            "type: AMQP, urls: ['amqp://localhost'], clientSecretRef: {name: login}",
        ),
        build_resource("Queue", "emails", "brokerRef: {name: main}"),
        build_resource("Endpoint", "mailer", "send: [{queue: emails}]"),
    ]
}
