//! Names the objects that connect a node to other brokers. No resource describes them.
//!
//! Only names are printed, because a connection's URL can contain a password.

use queueside_crds::error::ResourceError;
use serde::Deserialize;
use serde_json::json;

use crate::provision::ImportListing;
use crate::provision::jolokia::{self, Jolokia, Node};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct LinkNames {
    bridge_names: Vec<String>,
    cluster_connection_names: Vec<String>,
}

#[derive(Deserialize)]
struct BrokerConnection {
    name: String,
}

/// Adds the bridges, cluster connections and broker connections of `node` to the skipped objects of `listing`.
pub async fn describe_remote_links(
    jolokia: &Jolokia,
    node: &Node,
    listing: &mut ImportListing,
) -> Result<(), ResourceError> {
    const REASON: &str = "it connects brokers, which queueside does not manage";
    let requests = vec![
        jolokia::build_read_request(&node.mbean, &["BridgeNames", "ClusterConnectionNames"]),
        node.build_exec_request("listBrokerConnections", json!([])),
    ];
    let mut responses = jolokia.send_batch(&node.agent, requests).await?;
    let names: LinkNames = responses.take_next()?.parse()?;
    for name in names.bridge_names {
        listing.skip("bridge", name, REASON);
    }
    for name in names.cluster_connection_names {
        listing.skip("cluster connection", name, REASON);
    }
    match responses.take_next()?.parse_text::<Vec<BrokerConnection>>() {
        Ok(connections) => {
            for connection in connections {
                listing.skip(
                    "broker connection (federation, mirror or bridge)",
                    connection.name,
                    REASON,
                );
            }
        }
        Err(error) => listing.skip("configuration", "broker-connections", error.message),
    }
    listing.skip(
        "configuration",
        "federations, security-settings",
        "Jolokia cannot list these elements of broker.xml; they stay in effect on this broker",
    );
    Ok(())
}
