//! Follows docs/getting-started.md from the step at which the chart is installed and a broker is running.

use std::fs;

use anyhow::{Context, Result, ensure};
use e2e::fixtures::tools::get_repository_root;
use e2e::node::SHELL_IMAGE;

use crate::namespace::TestNamespace;

pub async fn getting_started_page_leads_to_first_message(namespace: &TestNamespace) -> Result<()> {
    let cluster = &namespace.cluster;
    namespace.set_pod_security_level("baseline").await?;
    let page = fs::read_to_string(get_repository_root().join("docs/getting-started.md"))?;
    let (_, steps) = page.split_once("## 3.").context("the page has no step 3")?;
    let blocks = steps
        .split("```sh\n")
        .skip(1)
        .filter_map(|text| text.split_once("```"));
    let mut script: String = blocks.map(|(commands, _)| commands).collect();

    let broker_spec = &namespace.build_broker_manifests(&cluster.broker).await?[0]["spec"];
    let credentials = cluster.broker.admin_credentials();
    for (placeholder, value) in [
        ("kubectl ", format!("kubectl -n {} ", namespace.name)),
        ("USERNAME", credentials.username),
        ("PASSWORD", credentials.password.0),
        (
            r#"["amqp://rabbitmq.messaging:5672"]"#,
            broker_spec["urls"].to_string(),
        ),
        (
            r#"["http://rabbitmq.messaging:15672"]"#,
            broker_spec["management"]["urls"].to_string(),
        ),
        ("curlimages/curl", SHELL_IMAGE.to_owned()),
    ] {
        script = script.replace(placeholder, &value);
    }

    let output = cluster.run_shell(&format!("set -e\n{script}")).await?;
    ensure!(
        output.trim_end().ends_with("hello, queue"),
        "unexpected output: {output}"
    );
    Ok(())
}
