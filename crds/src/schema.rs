//! Generates the CustomResourceDefinitions from the types in [`crate::spec`] and [`crate::status`].
//!
//! The Helm chart contains a copy of the output, and a test fails if that copy is out of date.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Map, Value, json};

use crate::key::{GROUP, Kind, VERSION};
use crate::spec::{BrokerSpec, DestinationSpec, EndpointSpec, list_kind_rules};
use crate::status::Status;

/// Returns the four CustomResourceDefinitions as one YAML stream.
pub fn render_yaml() -> Result<String, serde_saphyr::SerializeError> {
    let mut stream = String::new();
    for kind in Kind::CUSTOM {
        stream += "---\n";
        stream += &serde_saphyr::to_string(&build_definition(kind))?;
    }
    Ok(stream)
}

/// Returns the CustomResourceDefinition of `kind`, which must be one of [`Kind::CUSTOM`].
pub fn build_definition(kind: Kind) -> Value {
    let plural = kind.to_api_resource().plural;
    let singular = kind.name().to_lowercase();
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind.name(),
                "plural": plural,
                "shortNames": [format!("qs{}", &singular[..1])],
                "singular": singular,
                "categories": ["queueside"],
            },
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": build_printer_columns(kind),
                "schema": {"openAPIV3Schema": build_root_schema(kind)},
            }],
        },
    })
}

fn build_root_schema(kind: Kind) -> Value {
    let mut spec = match kind {
        Kind::Broker => build_structural_schema::<BrokerSpec>(),
        Kind::Queue | Kind::Topic => build_structural_schema::<DestinationSpec>(),
        Kind::Endpoint | Kind::Secret => build_structural_schema::<EndpointSpec>(),
    };
    if matches!(kind, Kind::Queue | Kind::Topic)
        && let Some(spec_rules) = spec["x-kubernetes-validations"].as_array_mut()
    {
        spec_rules.extend(list_kind_rules(kind));
    }
    let mut rules = Vec::new();
    match kind {
        Kind::Queue => {
            spec["description"] =
                "A durable queue on a Broker, with its limits and its dead-letter queue.".into();
            retain_properties(&mut spec, |field| field != "routing");
            rules.push(json!({
                "rule": "!has(self.spec.deadLetterQueue) || self.spec.deadLetterQueue != self.metadata.name",
                "fieldPath": ".spec.deadLetterQueue",
                "message": "must not be this Queue itself",
            }));
        }
        Kind::Topic => {
            spec["description"] =
                "A topic on a Broker. Each subscription gets a copy of each message, and the limits apply to each.".into();
            retain_properties(&mut spec, |field| !["queueType", "address"].contains(&field));
        }
        Kind::Endpoint => rules.push(json!({
            "rule": "size(self.metadata.name) <= 63",
            "message": "metadata.name must be at most 63 characters, because it is used as a label value",
        })),
        Kind::Broker | Kind::Secret => {}
    }
    let mut status = build_structural_schema::<Status>();
    retain_properties(&mut status, |field| Status::has_field(kind, field));
    // Helm, Flux and other users of kstatus take a resource without `observedGeneration` to be ready.
    status["default"] = json!({"observedGeneration": -1});
    let mut root = json!({
        "type": "object",
        "description": spec["description"],
        "required": ["spec"],
        "properties": {"spec": spec, "status": status},
    });
    if !rules.is_empty() {
        root["x-kubernetes-validations"] = rules.into();
    }
    root
}

fn retain_properties(schema: &mut Value, should_keep: impl Fn(&str) -> bool) {
    if let Some(properties) = schema["properties"].as_object_mut() {
        properties.retain(|field, _| should_keep(field));
    }
}

fn build_printer_columns(kind: Kind) -> Vec<Value> {
    let build_column = |name: &str, column_type: &str, path: &str| json!({"name": name, "type": column_type, "jsonPath": path});
    let build_wide_column =
        |name: &str, path: &str| json!({"name": name, "type": "string", "jsonPath": path, "priority": 1});
    let format_ready_path = |field: &str| format!(".status.conditions[?(@.type==\"Ready\")].{field}");
    let mut columns = vec![
        build_column("Ready", "string", &format_ready_path("status")),
        build_column("Reason", "string", &format_ready_path("reason")),
    ];
    columns.extend(match kind {
        Kind::Broker => {
            vec![
                build_column("Type", "string", ".spec.type"),
                build_column("Version", "string", ".status.version"),
            ]
        }
        Kind::Queue | Kind::Topic => vec![
            build_column("Messages", "integer", ".status.messages"),
            build_column("Consumers", "integer", ".status.consumers"),
            build_column("Dead-Letters", "integer", ".status.deadLetters"),
            build_wide_column("Broker", ".spec.brokerRef.name"),
            build_wide_column("Address", ".status.address"),
        ],
        Kind::Endpoint | Kind::Secret => vec![build_column("Secret", "string", ".status.secret")],
    });
    columns.extend([
        build_column("Age", "date", ".metadata.creationTimestamp"),
        build_wide_column("Message", &format_ready_path("message")),
    ]);
    columns
}

/// Generates the schema of `T` as a structural schema: the subset of OpenAPI that Kubernetes accepts.
fn build_structural_schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let generator = settings
        .with_transform(RecursiveTransform(make_structural))
        .into_generator();
    generator.into_root_schema_for::<T>().to_value()
}

/// Rewrites the keywords of one schema node that a structural schema does not allow.
fn make_structural(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else {
        return;
    };
    remove_nullability(schema);
    // schemars generates one subschema for each variant if the variants have doc comments.
    if let Some(Value::Array(variants)) = schema.remove("oneOf") {
        schema.insert("type".into(), "string".into());
        schema.insert(
            "enum".into(),
            variants.iter().map(|variant| variant["const"].clone()).collect(),
        );
    }
    schema.remove("title");
    // The API server rejects unknown fields by itself, and does not accept `additionalProperties: false`.
    if schema.get("additionalProperties") == Some(&Value::Bool(false)) {
        schema.remove("additionalProperties");
    }
    if schema.get("type").is_some_and(|name| name == "integer") {
        schema.insert("format".into(), "int64".into());
    }
    // The API server would write these defaults into every stored resource.
    if matches!(
        schema.get("default"),
        Some(Value::Null | Value::Object(_) | Value::Array(_))
    ) {
        schema.remove("default");
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
}

/// Makes a field non-nullable. The API server then drops a null value, which is the same as omitting the
/// field.
fn remove_nullability(schema: &mut Map<String, Value>) {
    // An `Option` is `anyOf: [T, null]`, or has `null` in its `type` and `enum`.
    if let Some(Value::Array(alternatives)) = schema.remove("anyOf")
        && let Some(Value::Object(inner_schema)) = alternatives.first()
    {
        for (keyword, value) in inner_schema {
            schema.entry(keyword).or_insert(value.clone());
        }
    }
    if let Some(Value::Array(types)) = schema.get("type") {
        let non_null_type = types.iter().find(|name| *name != "null").cloned();
        schema.insert("type".into(), non_null_type.unwrap_or_default());
    }
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
}
