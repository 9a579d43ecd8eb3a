//! `--manifests`: the sidecar reads the resources directly, without the operator.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::prelude::*;

pub fn add(suite: &mut Suite) {
    suite.add_for_all_brokers(test_cases![
        manifests_are_equivalent_in_every_file_format,
        unknown_field_is_reported_with_file_and_line,
        endpoint_flag_selects_one_of_several_endpoints,
        changed_manifests_are_reloaded,
    ]);
}

fn to_yaml(manifests: &[Value]) -> Result<String> {
    Ok(manifests
        .iter()
        .map(serde_saphyr::to_string)
        .collect::<Result<Vec<_>, _>>()?
        .join("---\n"))
}

/// Adds the fields that the API server sets, as in the output of `kubectl get -o yaml`.
fn add_server_fields(mut manifest: Value) -> Value {
    manifest["metadata"]["uid"] = json!("0f8fad5b-d9cb-469f-a165-70867728950e");
    manifest["metadata"]["resourceVersion"] = json!("812");
    manifest["metadata"]["creationTimestamp"] = json!("2026-01-01T00:00:00Z");
    manifest["metadata"]["managedFields"] = json!([{"manager": "kubectl", "fieldsV1": {"f:spec": {}}}]);
    match manifest
        .as_object_mut()
        .and_then(|fields| fields.remove("stringData"))
    {
        Some(Value::Object(string_data)) => {
            let encode = |value: Value| BASE64_STANDARD.encode(value.as_str().unwrap_or_default());
            manifest["data"] = string_data
                .into_iter()
                .map(|(key, value)| (key, encode(value)))
                .collect();
            manifest["type"] = json!("Opaque");
        }
        _ => manifest["status"] = json!({"observedGeneration": 1, "conditions": []}),
    }
    manifest
}

async fn manifests_are_equivalent_in_every_file_format(context: TestContext) -> Result<()> {
    set_client_secret(&context);
    let builder = context.declare_app("send: [{queue: orders}], receive: [{queue: orders}]");
    let clean = to_yaml(&context.get_manifests())?;
    let create_list =
        |items: Vec<Value>| json!({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": items});
    for (name, text) in [
        ("clean.yaml", clean.clone()),
        (
            "windows.yaml",
            format!("\u{feff}# café\n---\n{clean}---\n# nothing\n---\n").replace('\n', "\r\n"),
        ),
        ("list.json", format!("{:#}", create_list(context.get_manifests()))),
        (
            "kubectl.yaml",
            to_yaml(&[create_list(
                context
                    .get_manifests()
                    .into_iter()
                    .map(add_server_fields)
                    .collect(),
            )])?,
        ),
    ] {
        let app = builder
            .clone()
            .with_manifests(&context.write_file(name, &text)?)
            .await
            .context(name)?;
        app.send("orders", name).expect_status(200).await?;
        let message = context.receive_message("orders").await?;
        context.publish_message("orders", message).await?;
        assert_eq!(app.receive_and_ack("orders").await?.text(), name);
        app.stop().await?;
    }
    Ok(())
}

async fn unknown_field_is_reported_with_file_and_line(context: TestContext) -> Result<()> {
    set_client_secret(&context);
    let builder = context.declare_app("send: [{queue: orders, confirm: true}]");
    let text = to_yaml(&context.get_manifests())?.replace("confirm:", "confrim:");
    let line = 1 + text
        .lines()
        .position(|line| line.contains("confrim"))
        .context("the YAML does not contain the misspelled field")?;
    let error = builder
        .with_manifests(&context.write_file("typo.yaml", &text)?)
        .expect_startup_error()
        .await?;
    assert_contains_all(&error, &["typo.yaml", "confrim"]);
    assert!(
        error.contains(&format!(":{line}")) || error.contains(&format!("line {line}")),
        "{error}"
    );
    Ok(())
}

async fn endpoint_flag_selects_one_of_several_endpoints(context: TestContext) -> Result<()> {
    set_client_secret(&context);
    let _ = context.declare_endpoint("billing", "send: [{queue: invoices}]");
    let builder = context.declare_endpoint("checkout", "send: [{queue: orders}]");
    let builder =
        builder.with_manifests(&context.write_file("shop.yaml", &to_yaml(&context.get_manifests())?)?);
    assert_contains_all(
        builder.clone().expect_startup_error().await?,
        &["billing", "checkout"],
    );
    assert_contains_all(
        builder
            .clone()
            .arg("--endpoint", "shipping")
            .expect_startup_error()
            .await?,
        &["shipping"],
    );

    let checkout = builder.arg("--endpoint", "checkout").await?;
    checkout.send("orders", "x").expect_status(200).await?;
    // The credentials allow this, but the Endpoint does not list the queue.
    checkout
        .send("invoices", "x")
        .expect_problem(404, "unknown_name")
        .await?;
    Ok(())
}

async fn changed_manifests_are_reloaded(context: TestContext) -> Result<()> {
    set_client_secret(&context);
    let builder = context.declare_app("send: [{queue: orders, as: before}]");
    let text = to_yaml(&context.get_manifests())?;
    let app = builder
        .with_manifests(&context.write_file("shop.yaml", &text)?)
        .await?;
    context.write_file("shop.yaml", &text.replace("before", "after"))?;
    wait_until(
        || app.send("after", "x").into_future(),
        |response| response.status == 200,
    )
    .await?;
    app.send("before", "x")
        .expect_problem(404, "unknown_name")
        .await?;
    assert_eq!(context.get_depth("orders").await?, 1);
    Ok(())
}
