"""The transforms that users call. Each flattens the user's trees and runs the function under one interpreter."""
