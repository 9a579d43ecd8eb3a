//! The applications in `examples/apps` work unmodified with the Endpoints in that directory.

use e2e::fixtures::tools::{self, CondaEnvironment, get_repository_root};
use e2e::fixtures::{allocate_port, run_command};
use tokio::process::Command;

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        python_examples_price_orders,
        node_examples_price_orders,
        go_examples_price_orders
    ]);
}

async fn python_examples_price_orders(context: TestContext) -> Result<()> {
    let python = CondaEnvironment::install_named("python").await?;
    assert_orders_are_priced(&context, |app| {
        create_script_command(python.create_command("python"), &format!("python/{app}.py"))
    })
    .await
}

async fn node_examples_price_orders(context: TestContext) -> Result<()> {
    assert_orders_are_priced(&context, |app| {
        create_script_command(Command::new("node"), &format!("node/{app}.ts"))
    })
    .await
}

async fn go_examples_price_orders(context: TestContext) -> Result<()> {
    let mut go = Command::new("go");
    go.current_dir(get_repository_root().join("examples/apps/go"));
    go.env("CGO_ENABLED", "0")
        .env("GOCACHE", tools::get_tools_directory().join("go-cache"));
    // Builds are serialized, so that only the first compiles the standard library.
    static BUILD_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let build_guard = BUILD_LOCK.lock().await;
    run_command(
        go.args(["build", "-buildvcs=false", "-o"])
            .arg(context.directory())
            .arg("./..."),
        "",
    )
    .await?;
    drop(build_guard);
    assert_orders_are_priced(&context, |app| Command::new(context.directory().join(app))).await
}

fn create_script_command(mut interpreter: Command, file: &str) -> Command {
    interpreter.arg(get_repository_root().join("examples/apps").join(file));
    interpreter
}

async fn assert_orders_are_priced(context: &TestContext, command: impl Fn(&str) -> Command) -> Result<()> {
    let shop = context.declare_endpoint("shop", "receive: [{topic: order-events}]");
    let endpoints = std::fs::read_to_string(get_repository_root().join("examples/apps/endpoints.yaml"))?;
    let mut pods = Vec::new();
    for document in endpoints.split("\n---\n") {
        let port = allocate_port()?.to_string();
        let mut endpoint: Value = serde_saphyr::from_str(&document.replace("8080", &port))?;
        let name = endpoint["metadata"]["name"]
            .as_str()
            .context("the Endpoint has no name")?
            .to_owned();
        pods.push((
            context.declare_endpoint(&name, endpoint["spec"].take()),
            name,
            port,
        ));
    }
    for (builder, name, port) in pods {
        let sidecar = builder.await?;
        let mut app = command(&name);
        context.spawn_process(
            &name,
            app.env("QUEUESIDE_URL", &sidecar.url)
                .env("PORT", port)
                .env("no_proxy", "*"),
        )?;
    }

    let create_order = |sku: &str| json!({"id": "A-17", "sku": sku, "quantity": 3}).to_string();
    context
        .publish_messages(
            "orders",
            ["not JSON".to_owned(), create_order("gravel"), create_order("tea")],
        )
        .await?;
    let priced = shop.await?.receive_and_ack("order-events").await?;
    assert_eq!(
        priced.json(),
        json!({"id": "A-17", "sku": "tea", "quantity": 3, "totalCents": 1350})
    );
    context.wait_for_depth("orders.dlq", 2).await?;
    assert_eq!(
        sort_numerically(context.drain_queue("orders.dlq").await?),
        ["not JSON".to_owned(), create_order("gravel")]
    );
    Ok(())
}
