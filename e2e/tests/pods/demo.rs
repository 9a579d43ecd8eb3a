//! Runs `cargo demo`, which checks each response that it prints.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use e2e::fixtures::{BrokerKind, Process, Signal, retry_until_ok, run_command};
use tokio::process::Command;

use crate::namespace::TestNamespace;

fn create_demo_command() -> Command {
    Command::new(env!("CARGO_BIN_EXE_demo"))
}

fn ensure_scenario_ran(output: &str) -> Result<()> {
    for expected in [
        "$ kubectl apply -f examples/",
        "$ wait\n  {\"totalCents\":1350}",
        "  queueside_pool_sessions{",
    ] {
        ensure!(output.contains(expected), "{expected} is not in:\n{output}");
    }
    Ok(())
}

pub async fn runs_as_plain_processes(kind: BrokerKind) -> Result<()> {
    ensure_scenario_ran(
        &run_command(
            create_demo_command().args(["--no-pods", "--broker", kind.name()]),
            "",
        )
        .await?,
    )
}

pub async fn demo_runs_in_pods_as_root_and_cleans_up(_: &TestNamespace) -> Result<()> {
    let demo = Process::spawn("the demo", create_demo_command().arg("--keep"))?;
    let usage_text = demo.wait_until_ready(|| async {
        let log = demo.read_log();
        ensure!(log.contains("management API"));
        Ok(log
            .split_once("until Ctrl-C")
            .context("the demo did not print its usage text")?
            .1
            .to_owned())
    });
    let usage_text = usage_text.await?;
    ensure_scenario_ran(&demo.read_log())?;
    assert!(demo.read_log().contains("$ helm upgrade --install"));

    let lines: Vec<_> = usage_text
        .lines()
        .filter_map(|line| line.strip_prefix("$ "))
        .collect();
    let output = run_command(Command::new("bash").args(["-ec", &lines.join("\n")]), "").await?;
    assert!(output.ends_with("hello"), "{output}");

    let directory = Path::new(lines[0].split('\'').nth(1).context("no KUBECONFIG")?).with_file_name("");
    let launcher_pid = std::fs::read_to_string(directory.join("launcher.pid"))?
        .trim()
        .to_owned();
    let init_pid = std::fs::read_to_string(format!("/proc/{launcher_pid}/task/{launcher_pid}/children"))?
        .trim()
        .to_owned();
    demo.send_signal(Signal::INT)?;
    assert!(demo.wait().await?.success());
    retry_until_ok("the node to exit and its files to be removed", || async {
        ensure!(!directory.exists() && std::fs::read_link(format!("/proc/{init_pid}/exe")).is_err());
        Ok(())
    })
    .await
}
