//! Generates the gRPC client from the sidecar's `queueside.proto`, and lists that file's names for the snapshot test.

use std::error::Error;
use std::path::Path;

use protox::prost_reflect::{DescriptorPool, Kind};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../sidecar/proto");
    let descriptors = protox::compile(["queueside/v1/queueside.proto"], ["../sidecar/proto"])?;
    let names = list_names(&DescriptorPool::from_file_descriptor_set(descriptors.clone())?);
    std::fs::write(
        Path::new(&std::env::var("OUT_DIR")?).join("proto_names.txt"),
        names.join("\n"),
    )?;
    tonic_prost_build::configure()
        .build_server(false)
        .build_transport(false)
        .bytes(".")
        .compile_fds(descriptors)?;
    Ok(())
}

/// Returns one line for each method, message, field and enum value, with its types and number.
fn list_names(pool: &DescriptorPool) -> Vec<String> {
    let mut names = Vec::new();
    let stream_prefix = |is_streaming| if is_streaming { "stream " } else { "" };
    for service in pool.services() {
        for method in service.methods() {
            let input = format!(
                "{}{}",
                stream_prefix(method.is_client_streaming()),
                method.input().name()
            );
            let output = format!(
                "{}{}",
                stream_prefix(method.is_server_streaming()),
                method.output().name()
            );
            names.push(format!("rpc {}({input}) returns ({output})", method.full_name()));
        }
    }
    for message in pool.all_messages() {
        names.push(format!("message {}", message.full_name()));
        for field in message.fields() {
            let type_name = match field.kind() {
                Kind::Message(field_message) => field_message.name().to_owned(),
                Kind::Enum(field_enum) => field_enum.name().to_owned(),
                scalar => format!("{scalar:?}"),
            };
            let label = match field.containing_oneof() {
                Some(oneof) if oneof.is_synthetic() => "optional ".to_owned(),
                Some(oneof) => format!("oneof {} ", oneof.name()),
                None if field.is_list() || field.is_map() => "repeated ".to_owned(),
                None => String::new(),
            };
            names.push(format!(
                "field {} = {}: {label}{type_name}",
                field.full_name(),
                field.number()
            ));
        }
    }
    for enum_type in pool.all_enums() {
        for value in enum_type.values() {
            names.push(format!(
                "enum {} {} = {}",
                enum_type.full_name(),
                value.name(),
                value.number()
            ));
        }
    }
    names
}
