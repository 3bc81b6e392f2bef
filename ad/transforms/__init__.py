"""The transforms that users call, each a thin layer between their trees and one interpreter."""
