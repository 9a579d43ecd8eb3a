//! Parses the items of a JSON array one at a time, so that a batch is never in memory as a whole.

use std::marker::PhantomData;

use queueside_messaging::limits::MAX_BATCH_SIZE;
use queueside_messaging::{Error, ErrorKind};
use serde::Deserialize;

use super::json::strip_byte_order_mark;

/// Returns an upper bound of the number of items in the array `json`, given a byte that occurs once for each item
/// or between two items.
pub fn count_max_items(json: &[u8], marker: u8) -> usize {
    // Sums of one byte let the compiler vectorize the loop.
    let count_in_chunk = |chunk: &[u8]| chunk.iter().map(|&byte| u8::from(byte == marker)).sum::<u8>();
    let marker_count: usize = json.chunks(128).map(count_in_chunk).map(usize::from).sum();
    (marker_count + 1).min(MAX_BATCH_SIZE)
}

/// An iterator over at most [`MAX_BATCH_SIZE`] items, which ends at its first error. A clone continues from the same
/// item.
pub struct JsonItems<'a, T> {
    /// What follows the opening bracket or the last item. `None` after the end.
    remainder: Option<&'a [u8]>,
    item_count: usize,
    item_type: PhantomData<fn() -> T>,
}

impl<T> Clone for JsonItems<'_, T> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<'a, T: Deserialize<'a>> JsonItems<'a, T> {
    /// Fails unless `body` starts like an array.
    pub fn new(body: &'a [u8]) -> Result<Self, Error> {
        let Some(remainder) = strip_byte_order_mark(body).trim_ascii().strip_prefix(b"[") else {
            return Err(Error::bad_request("the body must be one JSON array"));
        };
        Ok(Self {
            remainder: Some(remainder),
            item_count: 0,
            item_type: PhantomData,
        })
    }

    fn parse_item(&mut self, remainder: &'a [u8]) -> Result<Option<T>, Error> {
        let json = match remainder.trim_ascii_start() {
            b"]" => return Ok(None),
            [b']', ..] => {
                return Err(Error::bad_request(
                    "the body must be one JSON array, with nothing after it",
                ));
            }
            json if self.item_count == 0 => json,
            [b',', json @ ..] => json,
            _ => return Err(Error::bad_request("expected `,` or `]` in the JSON array")),
        };
        if self.item_count == MAX_BATCH_SIZE {
            let detail = format!("the batch is over the limit of {MAX_BATCH_SIZE} items");
            return Err(Error::new(ErrorKind::TooLarge, detail));
        }
        let mut values = serde_json::Deserializer::from_slice(json).into_iter();
        let item = match values.next() {
            Some(result) => result.map_err(|error| Error::bad_request(error.to_string()))?,
            None => return Err(Error::bad_request("the JSON array is not closed")),
        };
        self.remainder = Some(&json[values.byte_offset()..]);
        self.item_count += 1;
        Ok(Some(item))
    }
}

impl<'a, T: Deserialize<'a>> Iterator for JsonItems<'a, T> {
    type Item = Result<T, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let remainder = self.remainder.take()?;
        self.parse_item(remainder).transpose()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 20_000, ..crate::create_seeded_config() })]

        #[test]
        fn items_and_errors_agree_with_parser_of_whole_array(json in r#" ?\[( |,|,|\]|"a"|"a"|"\],"|1){0,7}\]? ?"#) {
            let items = JsonItems::<String>::new(json.as_bytes()).and_then(Iterator::collect::<Result<Vec<_>, _>>);
            prop_assert!(items.as_ref().map_or(0, Vec::len) <= count_max_items(json.as_bytes(), b','));
            prop_assert_eq!(items.ok(), serde_json::from_str(&json).ok());
        }
    }
}
