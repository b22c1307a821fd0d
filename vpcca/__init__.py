"""vpcca"""
