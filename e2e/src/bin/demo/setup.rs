//! Starts the cluster, the broker, the operator and two sidecars, as plain processes or in pods.

use std::any::Any;
use std::path::Path;

use anyhow::{Context, Result};
use e2e::fixtures::tools::CondaEnvironment;
use e2e::fixtures::{
    ApiServer, BrokerKind, Operator, TestBroker, allocate_port, create_temp_directory, get_binary_path,
};
use e2e::node::{HELM_INSTALL, Node, SHELL_IMAGE};
use serde_json::{Value, json};

use crate::terminal::{Terminal, print_heading};

/// The command prefix and the ports with which an application reaches its sidecar.
pub struct App {
    command_prefix: String,
    port: u16,
    admin_port: u16,
}

impl App {
    pub fn format_curl(&self, options: &str, path: &str) -> String {
        format!(
            "{}curl -sS {options} localhost:{}{path}",
            self.command_prefix, self.port
        )
    }

    pub fn format_metrics_curl(&self) -> String {
        format!(
            "{}curl -sS localhost:{}/metrics",
            self.command_prefix, self.admin_port
        )
    }
}

pub struct DemoSetup {
    pub terminal: Terminal,
    pub checkout: App,
    pub warehouse: App,
    _processes: Box<dyn Any>,
    broker: TestBroker,
}

impl DemoSetup {
    pub async fn start_with_processes(kind: BrokerKind) -> Result<Self> {
        print_heading(&format!(
            "Starting etcd, kube-apiserver and {}. As root this demo runs real pods.",
            kind.type_name()
        ));
        get_binary_path("queueside-operator").await?;
        let binary_directory = get_binary_path("queueside-sidecar")
            .await?
            .parent()
            .context("the sidecar binary has no parent directory")?
            .to_owned();
        let (api, broker) = tokio::try_join!(ApiServer::start(), TestBroker::start(kind))?;
        let tools = vec![
            binary_directory,
            CondaEnvironment::install_named("curl").await?.get_bin_directory(),
            CondaEnvironment::install_base().await?.get_bin_directory(),
        ];
        let terminal = Terminal {
            tools,
            kubeconfig: api.kubeconfig().to_owned(),
        };

        print_heading("Install the resource types and start the operator");
        terminal
            .run("queueside-operator crds | kubectl apply -f -")
            .await?;
        api.install_crds().await?;
        println!("$ queueside-operator run &");
        let operator = Operator::start(api.kubeconfig(), &[]).await?;
        apply_resources(&terminal, broker.build_manifests("default", "main")?).await?;

        print_heading("Start a sidecar for each Endpoint, from the Secret that the operator wrote");
        let config_directory = create_temp_directory("demo")?;
        let (checkout, checkout_sidecar) =
            start_sidecar(&terminal, "checkout", config_directory.path()).await?;
        let (warehouse, warehouse_sidecar) =
            start_sidecar(&terminal, "warehouse", config_directory.path()).await?;
        let processes = Box::new((
            checkout_sidecar,
            warehouse_sidecar,
            config_directory,
            operator,
            api,
        ));
        Ok(Self {
            terminal,
            checkout,
            warehouse,
            _processes: processes,
            broker,
        })
    }

    pub async fn start_with_pods(kind: BrokerKind) -> Result<Self> {
        print_heading(&format!(
            "Building the two images, and starting a one-node cluster and {}",
            kind.type_name()
        ));
        let node = async {
            Node::start()
                .await
                .context("cannot start a node; `cargo demo --no-pods` does not need one")
        };
        let (node, broker) = tokio::try_join!(node, TestBroker::start(kind))?;
        let tools = vec![
            CondaEnvironment::install_named("pods").await?.get_bin_directory(),
            CondaEnvironment::install_base().await?.get_bin_directory(),
        ];
        let terminal = Terminal {
            tools,
            kubeconfig: node.kubeconfig(),
        };

        print_heading("Install the chart");
        terminal.run(&format!("{HELM_INSTALL} --hide-notes")).await?;
        apply_resources(
            &terminal,
            node.build_broker_manifests(&broker, "default", "main").await?,
        )
        .await?;

        print_heading("One label gives a pod its sidecar");
        let checkout = start_pod(&terminal, "checkout").await?;
        let warehouse = start_pod(&terminal, "warehouse").await?;
        terminal
            .run("kubectl wait --for=condition=Ready pods --all --timeout=3m")
            .await?;
        terminal.run_and_expect("kubectl get pods", "2/2").await?;
        Ok(Self {
            terminal,
            checkout,
            warehouse,
            _processes: Box::new(node),
            broker,
        })
    }

    pub fn print_usage(&self) {
        print_heading("Everything stays up until Ctrl-C. In another shell:");
        println!("$ {}", self.terminal.format_exports());
        println!("$ kubectl get queueside");
        println!("$ {}", self.checkout.format_curl("-d hello", "/v1/send/orders"));
        println!(
            "$ {}",
            self.warehouse.format_curl("-i -X POST", "/v1/receive/orders")
        );
        let admin = self.broker.admin_credentials();
        let url = self.broker.management_url();
        let user = admin.username;
        let password = admin.password.0;
        println!("\nThe broker's management API is at {url}, for {user} with the password {password}.");
    }
}

async fn apply_resources(terminal: &Terminal, broker: Vec<Value>) -> Result<()> {
    print_heading("Declare the broker; examples/brokers/ has such a resource for each type");
    let list = json!({"apiVersion": "v1", "kind": "List", "items": broker});
    terminal
        .run_with_input("kubectl apply -f -", &list.to_string())
        .await?;
    print_heading("Declare the queues, the topic, and what each app may do");
    terminal.run("kubectl apply -f examples/").await?;
    let ready = terminal
        .run("kubectl wait --for=condition=Ready qse --all --timeout=3m")
        .await;
    terminal
        .run(if ready.is_ok() {
            "kubectl get queueside"
        } else {
            "kubectl get queueside -o wide"
        })
        .await?;
    ready?;
    Ok(())
}

async fn start_sidecar(
    terminal: &Terminal,
    endpoint: &str,
    config_directory: &Path,
) -> Result<(App, e2e::fixtures::Process)> {
    let config = format!("'{}/{endpoint}.json'", config_directory.display());
    let secret = format!(r"kubectl get secret queueside-{endpoint} -o jsonpath='{{.data.config\.json}}'");
    terminal.run(&format!("{secret} | base64 -d >{config}")).await?;
    let app = App {
        command_prefix: String::new(),
        port: allocate_port()?,
        admin_port: allocate_port()?,
    };
    let listen = format!(
        "--listen 127.0.0.1:{} --admin-listen 127.0.0.1:{}",
        app.port, app.admin_port
    );
    let sidecar = terminal.start(endpoint, &format!("queueside-sidecar --config {config} {listen}"))?;
    let ready = format!("curl -sSf localhost:{}/readyz", app.admin_port);
    sidecar
        .wait_until_ready(|| terminal.run_silently(&ready, ""))
        .await?;
    Ok((app, sidecar))
}

async fn start_pod(terminal: &Terminal, endpoint: &str) -> Result<App> {
    let label = format!("queueside.dev/endpoint={endpoint}");
    terminal
        .run(&format!(
            "kubectl run {endpoint} --image={SHELL_IMAGE} --labels={label}"
        ))
        .await?;
    Ok(App {
        command_prefix: format!("kubectl exec {endpoint} -c {endpoint} -- "),
        port: 7070,
        admin_port: 7071,
    })
}
