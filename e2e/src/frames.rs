//! The minimum of AMQP 1.0 framing that the proxies need to inject faults.

pub const ATTACH: u8 = 0x12;
pub const FLOW: u8 = 0x13;
pub const TRANSFER: u8 = 0x14;
pub const DISPOSITION: u8 = 0x15;
pub const DETACH: u8 = 0x16;
pub const END: u8 = 0x17;

/// Returns the length of the frame or protocol header that begins with the bytes `start`.
pub fn get_frame_length(start: [u8; 4]) -> usize {
    if start == *b"AMQP" {
        8
    } else {
        (u32::from_be_bytes(start) as usize).max(8)
    }
}

/// Returns true if the descriptor after the 8-byte header of `frame` is that of `performative`.
pub fn has_performative(performative: u8, frame: &[u8]) -> bool {
    frame[8..].starts_with(&[0, 0x53, performative])
}
