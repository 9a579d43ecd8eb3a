//! Tests of the rendered Helm chart. They do not need a node.

use anyhow::{Context, Result};
use e2e::fixtures::tools::{CondaEnvironment, get_repository_root};
use e2e::fixtures::{ApiServer, create_temp_directory, retry_until_ok, run_command};
use e2e::node::Tools;
use serde_json::{Value, json};

pub const ALL_FEATURES_FLAGS: &str =
    "--set podMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true";

async fn render_text(flags: &str) -> Result<String> {
    render_chart("charts/queueside", flags).await
}

async fn render_chart(chart: &str, flags: &str) -> Result<String> {
    run_helm(&format!(
        "template queueside {chart} -n queueside --set registry=localhost {flags}"
    ))
    .await
}

async fn run_helm(arguments: &str) -> Result<String> {
    run_command(
        &mut Tools::install()
            .await?
            .create_shell_command(&format!("helm {arguments}")),
        "",
    )
    .await
}

pub async fn render_objects(flags: &str) -> Result<Vec<Value>> {
    Ok(serde_saphyr::from_multiple(&render_text(flags).await?)?)
}

pub async fn render(flags: &str, kind: &str) -> Result<Vec<Value>> {
    let mut objects = render_objects(flags).await?;
    objects.retain(|object| object["kind"] == kind);
    Ok(objects)
}

pub async fn rendering_is_deterministic() -> Result<()> {
    let first = render_text(ALL_FEATURES_FLAGS).await?;
    for _ in 0..3 {
        assert!(render_text(ALL_FEATURES_FLAGS).await? == first);
    }
    assert!(
        !first.contains("caBundle"),
        "the chart must leave caBundle to the operator"
    );
    assert!(
        !first.contains("\nkind: Secret"),
        "the chart must leave Secrets to the operator"
    );
    Ok(())
}

pub async fn packaged_chart_is_complete_and_uses_images_of_this_version() -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    let directory = create_temp_directory("chart")?;
    let directory = directory.path().display();
    run_helm(&format!("package charts/queueside --destination '{directory}'")).await?;
    let packaged = render_chart(
        &format!("'{directory}/queueside-{version}.tgz'"),
        ALL_FEATURES_FLAGS,
    )
    .await?;
    assert!(packaged == render_text(ALL_FEATURES_FLAGS).await?);
    assert!(packaged.contains(&format!("localhost/queueside-sidecar:{version}\n")));
    let bake = std::fs::read_to_string(get_repository_root().join("docker-bake.hcl"))?;
    assert!(
        bake.contains(&format!(r#"default = "{version}""#)),
        "docker-bake.hcl does not use the tag {version}"
    );
    Ok(())
}

pub async fn oldest_supported_kubernetes_accepts_chart_and_examples() -> Result<()> {
    let api = ApiServer::start_from(&CondaEnvironment::install_named("oldest-kubernetes").await?).await?;
    let tools = Tools::install().await?;
    let run_shell = async |line: &str| {
        let cache = api.kubeconfig().with_file_name("kubectl-cache");
        run_command(
            tools
                .create_shell_command(line)
                .env("KUBECONFIG", api.kubeconfig())
                .env("KUBECACHEDIR", cache),
            "",
        )
        .await
    };
    let version: Value = serde_json::from_str(&run_shell("kubectl get --raw /version").await?)?;
    let expected_constraint = format!(
        ">={}.0-0",
        version["gitVersion"]
            .as_str()
            .and_then(|git_version| git_version[1..].rsplit_once('.'))
            .context("no version")?
            .0
    );
    assert!(
        run_helm("show chart charts/queueside")
            .await?
            .contains(&expected_constraint),
        "the chart's kubeVersion does not start at {version}"
    );

    run_shell("helm install queueside charts/queueside --set registry=localhost").await?;
    retry_until_ok("the examples to be accepted", || {
        run_shell("kubectl apply -f examples")
    })
    .await?;
    Ok(())
}

pub async fn invalid_value_is_rejected_by_name() -> Result<()> {
    for (flags, expected) in [
        ("--set operator.replica=3", "replica"),
        ("--set operator.replicas=many", "/operator/replicas"),
        ("--set watchNamespaces=shop", "/watchNamespaces"),
        ("--set 'watchNamespaces={Shop}'", "/watchNamespaces/0"),
        ("--set sidecar.logLevel=loud", "/sidecar/logLevel"),
        (
            "--set sidecar.resources.limits.memory=256MB",
            "/sidecar/resources/limits/memory",
        ),
        ("--set registry=https://registry.example.com", "/registry"),
        ("--set registry=", "set registry"),
        (
            r"--set 'operator.podLabels.queueside\.dev/endpoint=shop'",
            "operator.podLabels",
        ),
        (
            "--set operator.hostNetwork=true,injector.port=10250",
            "the kubelet",
        ),
        ("--set injector.port=8080", "operator.adminPort"),
        ("--kube-version 1.28.9", "kubeVersion"),
    ] {
        let error = format!(
            "{:#}",
            render_text(flags)
                .await
                .err()
                .with_context(|| format!("{flags} was accepted"))?
        );
        let (_, helm_error) = error.split_once("Error:").context("Helm did not run")?;
        assert!(helm_error.contains(expected), "{flags}: {helm_error}");
    }
    render_text("--kube-version 1.29.1-eks-b9c9ed7").await?;
    Ok(())
}

pub async fn image_and_resource_values_reach_operator_deployment() -> Result<()> {
    let flags = "--set registry=registry.example.com:5000/team/,tag=v2,sidecar.image=other/sidecar@sha256:ab \
        --set 'operator.imagePullSecrets={mine},sidecar.imagePullSecrets={theirs}' \
        --set sidecar.resources.limits.cpu=2,sidecar.resources.limits.memory=null";
    let pod = &render(flags, "Deployment").await?[0]["spec"]["template"]["spec"];
    assert_eq!(pod["imagePullSecrets"], json!([{"name": "mine"}]));
    assert_eq!(
        pod["containers"][0]["image"],
        "registry.example.com:5000/team/queueside-operator:v2"
    );
    let arguments = pod["containers"][0]["args"].as_array().context("no arguments")?;
    for expected in [
        "--sidecar-image=other/sidecar@sha256:ab",
        "--sidecar-pull-secret=theirs",
        r#"--sidecar-resources={"limits":{"cpu":"2"},"requests":{"cpu":"10m","memory":"16Mi"}}"#,
    ] {
        assert!(
            arguments.contains(&expected.into()),
            "{expected} is not in {arguments:?}"
        );
    }
    Ok(())
}
