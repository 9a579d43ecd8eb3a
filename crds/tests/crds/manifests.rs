//! Tests of manifest parsing: accepted encodings, and the locations in error messages.

use queueside_crds::manifests::Manifests;

use crate::{format_resource, parse_manifests};

const VALID_MANIFESTS: &str = "\
apiVersion: v1
kind: Secret
metadata:
  name: login
stringData:
  username: app
  password: größe
---
apiVersion: queueside.dev/v1alpha1
kind: Broker
metadata:
  name: main
spec:
  type: RabbitMQ
  urls: [amqp://mq]
  clientSecretRef: {name: login}
---
apiVersion: queueside.dev/v1alpha1
kind: Queue
metadata:
  name: orders
spec:
  brokerRef: {name: main}
---
apiVersion: queueside.dev/v1alpha1
kind: Endpoint
metadata:
  name: app
spec:
  send:
    - queue: orders
      confirm: false
";

#[test]
fn equivalent_manifest_encodings_produce_same_config() {
    let expected_config = parse_manifests(VALID_MANIFESTS)
        .build_sidecar_config(None)
        .unwrap();
    assert_eq!(
        expected_config.brokers["main"].login.as_ref().unwrap().password.0,
        "größe"
    );
    assert!(!expected_config.send["orders"].confirm);

    let items: Vec<serde_json::Value> = serde_saphyr::from_multiple(VALID_MANIFESTS).unwrap();
    let list = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": items});
    let stored_fields = "  name: orders\n  uid: a\n  resourceVersion: '7'\n  creationTimestamp: 2026-01-01T00:00:00Z\nstatus: {name: orders}\n";
    for text in [
        format!("\u{feff}{VALID_MANIFESTS}").replace('\n', "\r\n"),
        format!("# notes\n---\n---\n{VALID_MANIFESTS}...\n---\n# nothing\n"),
        format!("{VALID_MANIFESTS}  receive:\n---\napiVersion: apps/v1\nkind: Deployment\n"),
        format!("{VALID_MANIFESTS}---\napiVersion: v1\nkind: Endpoints\n"),
        VALID_MANIFESTS
            .replace("stringData", "data")
            .replace("username: app", "username: YXBwCg==")
            .replace("größe", "Z3LDtsOfZQ=="),
        VALID_MANIFESTS.replace("  name: orders\n", stored_fields),
        list.to_string(),
        format!("\u{feff}{list:#}").replace("  ", "\t"),
    ] {
        assert_eq!(
            parse_manifests(&text).build_sidecar_config(None).unwrap(),
            expected_config,
            "{text}"
        );
    }
}

#[test]
fn invalid_manifest_error_names_file_line_and_field() {
    for (valid_text, invalid_text, expected_prefix) in [
        ("confirm:", "confrim:", "app.yaml:32: spec.send[0].confrim"),
        (
            "queue: orders",
            "queue: Orders",
            "app.yaml:31: spec.send[0].queue",
        ),
        ("kind: Queue", "kind: Qeueu", "app.yaml:19: kind"),
        (
            "v1alpha1\nkind: Queue",
            "v1\nkind: Queue",
            "app.yaml:18: apiVersion",
        ),
        ("amqp://mq", "amqp://app:größe@mq", "app.yaml:15: spec.urls[0]"),
        ("stringData", "data", "app.yaml:6: data.username"),
        (
            "password: größe",
            "password: 123456",
            "app.yaml:7: stringData.password",
        ),
        (
            "  type: RabbitMQ",
            "  type: RabbitMQ\n  type: Artemis",
            "app.yaml:15: ",
        ),
    ] {
        let error = Manifests::default()
            .add("app.yaml", &VALID_MANIFESTS.replace(valid_text, invalid_text))
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with(expected_prefix) && !error.contains("größe"),
            "{invalid_text}: {error}"
        );
    }
}

#[test]
fn type_specific_broker_field_is_accepted_only_with_its_types() {
    let cases: [(&str, &str, &[&str]); 4] = [
        ("virtualHost", "shop", &["RabbitMQ", "AMQP"]),
        ("features", "[Delay]", &["ActiveMQClassic", "AMQP"]),
        (
            "management",
            "{urls: ['http://mq'], secretRef: {name: admin}}",
            &["RabbitMQ", "Artemis", "ActiveMQClassic"],
        ),
        ("amqp", "{}", &["AMQP"]),
    ];
    for (field, value, supporting_types) in cases {
        for broker_type in ["RabbitMQ", "Artemis", "ActiveMQClassic", "AMQP"] {
            let spec = format!("type: {broker_type}, urls: ['amqp://mq'], {field}: {value}");
            let result =
                Manifests::default().add("broker.yaml", &format_resource("Broker", "mq/main", &spec));
            let expected_result = if supporting_types.contains(&broker_type) {
                Ok(())
            } else {
                Err(format!("spec.{field}: is not supported with type {broker_type}"))
            };
            assert_eq!(result.map_err(|error| error.message), expected_result, "{spec}");
        }
    }
}

#[test]
fn misspelled_type_or_invalid_secret_name_is_an_error_and_other_types_are_skipped() {
    for (api_version, kind, name, expected) in [
        ("v1", "secret", "a", "did you mean \"Secret\"?"),
        ("v1", "Namespaces", "a", "did you mean \"Namespace\"?"),
        ("V1", "Secret", "a", "apiVersion: must be v1"),
        (
            "v1",
            "Secret",
            "Zürich",
            "metadata.name: must be a Kubernetes name",
        ),
        (
            "queuside.dev/v1alpha1",
            "Queue",
            "a",
            "apiVersion: must be queueside.dev/v1alpha1",
        ),
        (
            "Queueside.dev/v1alpha1",
            "Queue",
            "a",
            "apiVersion: must be queueside.dev/v1alpha1",
        ),
        ("rabbitmq.com/v1beta1", "Queue", "a", ""),
        ("secretmanager.aws.upbound.io/v1beta1", "Secret", "a", ""),
        ("v1", "Service", "a", ""),
    ] {
        let text = format!("{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: {name}}}}}");
        match Manifests::default().add("file", &text) {
            Ok(()) => assert_eq!(expected, "", "{text}"),
            Err(error) => assert!(
                !expected.is_empty() && error.message.contains(expected),
                "{text}: {error}"
            ),
        }
    }
}
