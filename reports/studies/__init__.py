"""What-if studies: reading one, evaluating its points, keeping the rows and finding what they show."""
